"""Turning prompts with media into the text decoder's inputs.

The stock model runs on each prompt alone, up to the point where it calls its text decoder. What it was about to
pass (embeddings with the media in place, rotary positions, masks) is recorded and then arranged for the whole
micro-batch. So each tower runs once per prompt, each architecture computes its own positions, and a placeholder id
in a response is just a token.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lightrft_like.data.types import Prompt
from lightrft_like.models.attention import MaskRule
from lightrft_like.models.batching import Layout
from lightrft_like.models.hooks import forward_replaced

Inputs = dict[str, Any]


class _Reached(Exception):
    """Unwinds the stock forward pass at the decoder's door."""


def find_towers(model: nn.Module, decoder: nn.Module) -> dict[str, nn.Module]:
    """The outermost sub-models beside the text decoder: the vision and audio encoders."""
    towers: dict[str, nn.Module] = {}
    inside = set(decoder.modules())
    for name, module in model.named_modules():
        beside = module not in inside and isinstance(module, PreTrainedModel) and decoder not in module.modules()
        if beside and not any(name.startswith(f"{outer}.") for outer in towers):
            towers[name] = module
    return towers


def stock_inputs(prompt: Prompt, continuation: list[int], device: torch.device) -> Inputs:
    """The arguments of the stock forward pass on one sequence."""
    ids = torch.tensor([prompt.ids + continuation], device=device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    for name, value in prompt.media.items():
        if name.endswith("token_type_ids"):
            value = nn.functional.pad(value, (0, len(continuation)))
        inputs[name] = value.to(device) if isinstance(value, Tensor) else value
    return inputs


@contextmanager
def remembering(towers: dict[str, nn.Module], outputs: dict[Any, Any], origin: str) -> Iterator[None]:
    """Within one forward pass, take the towers' results from `outputs`, or leave them there for the next.

    Models with the same `origin` have the same frozen towers, so actor, reference and critic share the results.
    """
    calls = itertools.count()

    def remembered(forward: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            key = origin, next(calls)
            if key not in outputs:
                outputs[key] = forward(*args, **kwargs)
            return copy.copy(outputs[key])  # callers overwrite fields of the output

        return call

    with ExitStack() as stack:
        for tower in towers.values():
            stack.enter_context(forward_replaced(tower, remembered(tower.forward)))
        yield


def record_decoder_inputs(model: nn.Module, decoder: Any, inputs: Inputs) -> Inputs:
    recorded: Inputs = {}

    def record(*_: Any, **kwargs: Any) -> None:
        recorded.update(kwargs)
        raise _Reached

    try:
        with forward_replaced(decoder, record):
            model(**inputs, use_cache=False)
    except _Reached:
        pass
    if recorded.get("inputs_embeds") is None:
        recorded["inputs_embeds"] = decoder.get_input_embeddings()(inputs["input_ids"])
    return recorded


def prompt_rule(recorded: Inputs | None) -> MaskRule | dict[str, MaskRule] | None:
    mask = recorded.get("attention_mask") if recorded else None
    return mask if isinstance(mask, MaskRule | dict) else None


def next_position(recorded: Inputs | None, length: int) -> int:
    """Multimodal rotary positions count an image by its side, not its tokens; text goes on from the last."""
    positions = recorded.get("position_ids") if recorded else None
    return length if positions is None else round(positions[..., -1].max().item()) + 1


def arrange(layout: Layout, prompts: list[Inputs | None], text: Inputs) -> Inputs:
    """The decoder's inputs in the shape of `layout.grid`.

    `prompts` has each group's recorded inputs, or None if it has no media; `text` was recorded on the whole pool
    without media, and supplies every token that no recorded prompt covers.
    """
    embeddings = text["inputs_embeds"]
    device, size = embeddings.device, embeddings.shape[1]
    grid = layout.grid.to(device)
    starts = itertools.accumulate((sum(group) for group in layout.segments), initial=0)
    placed = [(start, group, p) for start, group, p in zip(starts, layout.segments, prompts, strict=False) if p]
    pool = {name: value[0].clone() for name, value in _per_token(text, size).items()}
    positions = layout.positions.to(device)
    features: dict[str, list[list[Tensor]]] = {}
    for start, group, recorded in placed:
        end = start + group[0]
        for name, value in _per_token(recorded, group[0]).items():
            pool.setdefault(name, value.new_zeros(size, *value.shape[2:]))[start:end] = value[0]
        if (own := recorded.get("position_ids")) is not None:  # [1, prompt] or [axes, 1, prompt]
            positions = positions.to(own.dtype).expand(*own.shape[:-2], size).clone()
            positions[..., start:end] = own[..., 0, :]
            positions[..., end : start + sum(group)] += next_position(recorded, group[0]) - group[0]
        for name, value in recorded.items():
            if isinstance(value, list):
                features.setdefault(name, []).append(value)
    inputs: Inputs = {name: value[grid] for name, value in pool.items()}
    for name, lists in features.items():
        # Qwen3-VL adds features at several depths: each is [marked tokens, hidden], beside a boolean marker.
        marked = next(value for value in pool.values() if value.dtype == torch.bool)
        order = (marked.cumsum(0) - 1)[grid][marked[grid]]
        inputs[name] = [torch.cat(depth)[order] for depth in zip(*lists, strict=True)]
    return inputs | {"position_ids": positions[..., grid]}


def answered(recorded: Inputs, text: Inputs, prompt_length: int) -> Inputs:
    """Inputs recorded on a prompt and blank tokens, with the response from `text` in place of those."""
    responses = _per_token(text, text["inputs_embeds"].shape[1])
    return recorded | {
        name: torch.cat([recorded[name][:, :prompt_length], value[:, prompt_length:]], 1)
        for name, value in responses.items()
    }


def _per_token(recorded: Inputs, length: int) -> dict[str, Tensor]:
    return {
        name: value
        for name, value in recorded.items()
        if isinstance(value, Tensor)
        and value.shape[:2] == (1, length)
        and name not in ("input_ids", "position_ids", "attention_mask")
    }
