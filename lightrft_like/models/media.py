"""Turning prompts with media into the text decoder's inputs.

The stock model runs on each prompt alone, up to the point where it calls its text decoder. What it was about to
pass (embeddings with the media in place, rotary positions, masks) is recorded and then arranged for the whole
micro-batch. So each tower runs once per prompt, each architecture computes its own positions, and a placeholder id
in a response is just a token.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lightrft_like.data.types import Prompt
from lightrft_like.kernels.types import MaskRule
from lightrft_like.models.attention import PromptMask
from lightrft_like.models.batching import Layout
from lightrft_like.models.hooks import forward_replaced

Inputs = dict[str, Any]  # keyword arguments of a forward pass


class _ReachedDecoder(Exception):
    """Ends the stock forward pass at the point where it calls its text decoder."""


def find_towers(model: nn.Module, decoder: nn.Module) -> dict[str, nn.Module]:
    """The outermost sub-models beside the text decoder: the vision and audio encoders."""
    towers: dict[str, nn.Module] = {}
    in_decoder = set(decoder.modules())
    for name, module in model.named_modules():
        beside = module not in in_decoder and isinstance(module, PreTrainedModel) and decoder not in module.modules()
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


def record_decoder_inputs(model: nn.Module, decoder: Any, inputs: Inputs) -> Inputs:
    """Runs `model` until it calls `decoder`, and returns the keyword arguments of that call."""
    recorded: Inputs = {}

    def record(*_: Any, **kwargs: Any) -> None:
        recorded.update(kwargs)
        raise _ReachedDecoder

    try:
        with forward_replaced(decoder, record):
            model(**inputs, use_cache=False)
    except _ReachedDecoder:
        pass
    if recorded.get("inputs_embeds") is None:
        recorded["inputs_embeds"] = decoder.get_input_embeddings()(inputs["input_ids"])
    return recorded


def prompt_mask(recorded: Inputs | None) -> PromptMask:
    """The attention mask that the model made for a prompt with media, if it made one."""
    mask = recorded.get("attention_mask") if recorded else None
    return mask if isinstance(mask, MaskRule | dict) else None


def next_position(recorded: Inputs | None, prompt_length: int) -> int:
    """The position of a response's first token. Under M-RoPE, an image takes fewer positions than it has tokens."""
    positions = recorded.get("position_ids") if recorded else None
    return prompt_length if positions is None else round(positions[..., -1].max().item()) + 1


def arrange(layout: Layout, prompts: list[Inputs | None], text: Inputs) -> Inputs:
    """The decoder's inputs in the shape of `layout.grid`.

    `prompts` has each group's recorded inputs, or None if it has no media. `text` was recorded on all of `layout.ids`
    without media, and supplies every token that no recorded prompt covers.
    """
    embeddings = text["inputs_embeds"]  # [1, tokens, hidden]
    tokens = embeddings.shape[1]
    per_token = {name: value[0].clone() for name, value in _per_token(text, tokens).items()}  # each [tokens, ...]
    positions = layout.positions.to(embeddings.device)
    # Qwen3-VL adds visual features at several depths. By argument, prompt and depth: [visual tokens, hidden].
    deep_features: dict[str, list[list[Tensor]]] = {}

    group_end = 0
    for group, recorded in zip(layout.segments, prompts, strict=True):
        start = group_end
        prompt_length = group[0]
        prompt_end = start + prompt_length
        group_end = start + sum(group)
        if not recorded:
            continue
        for name, value in _per_token(recorded, prompt_length).items():
            if name not in per_token:
                per_token[name] = value.new_zeros(tokens, *value.shape[2:])
            per_token[name][start:prompt_end] = value[0]
        prompt_positions = recorded.get("position_ids")  # [1, prompt], or [axes, 1, prompt] under M-RoPE
        if prompt_positions is not None:
            positions = positions.to(prompt_positions.dtype).expand(*prompt_positions.shape[:-2], tokens).clone()
            positions[..., start:prompt_end] = prompt_positions[..., 0, :]
            positions[..., prompt_end:group_end] += next_position(recorded, prompt_length) - prompt_length
        for name, value in recorded.items():
            if isinstance(value, list):
                deep_features.setdefault(name, []).append(value)

    grid = layout.grid.to(embeddings.device)
    inputs: Inputs = {name: value[grid] for name, value in per_token.items()}
    for name, by_prompt in deep_features.items():
        is_visual = next(value for value in per_token.values() if value.dtype == torch.bool)
        feature_rows = (is_visual.cumsum(0) - 1)[grid][is_visual[grid]]  # of the grid's visual tokens, in its order
        inputs[name] = [torch.cat(depth)[feature_rows] for depth in zip(*by_prompt, strict=True)]
    return inputs | {"position_ids": positions[..., grid]}


def with_response(recorded: Inputs, text: Inputs, prompt_length: int) -> Inputs:
    """`recorded` is of a prompt and placeholder tokens. This puts the response from `text` in the place of those."""
    per_token = _per_token(text, text["inputs_embeds"].shape[1])
    return recorded | {
        name: torch.cat([recorded[name][:, :prompt_length], value[:, prompt_length:]], 1)
        for name, value in per_token.items()
    }


def _per_token(recorded: Inputs, tokens: int) -> dict[str, Tensor]:
    """The inputs of shape [1, tokens, ...], such as the embeddings, except those that the layout itself supplies."""
    return {
        name: value
        for name, value in recorded.items()
        if isinstance(value, Tensor)
        and value.shape[:2] == (1, tokens)
        and name not in ("input_ids", "position_ids", "attention_mask")
    }
