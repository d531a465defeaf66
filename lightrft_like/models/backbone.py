"""A stock model up to its output layer, run on groups of samples."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from lightrft_like.data.types import Prompt
from lightrft_like.errors import UserError
from lightrft_like.models import media
from lightrft_like.models.attention import SHARED_ATTENTION, Attend, Call, Segments
from lightrft_like.models.batching import Layout, MicroBatch, Packer
from lightrft_like.models.hooks import attribute_set, forward_replaced


class Backbone(nn.Module):
    """Always in eval mode, which switches off every kind of dropout and routing noise at once."""

    def __init__(self, model: Any, multimodal: bool) -> None:
        super().__init__()
        self.model = model.eval()
        self.multimodal = multimodal
        self.shared = False
        self.text_config = self.decoder.config if multimodal else model.config
        self._stock_attention = self.text_config._attn_implementation
        self.fixed_towers: dict[str, nn.Module] = {}  # those whose outputs can be reused

    @property
    def decoder(self) -> Any:
        return self.model.get_decoder()

    @property
    def towers(self) -> dict[str, nn.Module]:
        return media.find_towers(self.model, self.decoder) if self.multimodal else {}

    @property
    def layers(self) -> list[nn.Module]:
        """The repeated blocks of the decoder and the towers."""
        return [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def packer(self) -> Packer:
        return Packer(self.shared, _switch_length(self.text_config), not self.fixed_towers)

    def share_prompts(self, shared: bool) -> None:
        self.shared = shared
        self.text_config._attn_implementation = SHARED_ATTENTION if shared else self._stock_attention

    @contextmanager
    def stock(self) -> Iterator[Any]:
        """The model exactly as transformers loaded it."""
        with attribute_set(self.text_config, "_attn_implementation", self._stock_attention):
            yield self.model

    def freeze_towers(self) -> None:
        self.fixed_towers = self.towers
        if not self.fixed_towers:
            raise UserError("model.freeze_towers has no effect: this model has no vision or audio tower")
        for tower in self.fixed_towers.values():
            tower.requires_grad_(False)

    def towers_remembered(self, prompt: Prompt) -> AbstractContextManager[None]:
        return media.remembering(self.fixed_towers, prompt.tower_outputs, self.model.name_or_path)

    def checkpoint_layers(self) -> None:
        """transformers' own switch works in training mode only."""
        if not self.layers:
            raise UserError("model.gradient_checkpointing: this architecture does not support it")
        for layer in self.layers:
            layer.forward = partial(_checkpointed, layer.forward)

    def forward(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """The states that predict the trained tokens, [trained, hidden], and those tokens."""
        layout = Layout.of(batch, self.shared)
        states = self._run_layout(layout, [self._record(group.prompt) for group in batch])
        return states[layout.predictors.to(self.device)], layout.targets.to(self.device)

    def prefill(self, batch: MicroBatch, observer: Callable[[Call], None]) -> tuple[Tensor, list[int]]:
        """For groups of one empty response: each prompt's last state, and the position that follows it."""
        layout = Layout.of(batch, shared=True)
        recorded = [self._record(group.prompt) for group in batch]
        lengths = [len(group.prompt.ids) for group in batch]
        states = self._run_layout(layout, recorded, observer)
        return states[torch.tensor(lengths).cumsum(0) - 1], list(map(media.next_position, recorded, lengths))

    def decode(self, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """One token of each running sequence, side by side in one row."""
        return self._run({"input_ids": ids[None], "position_ids": positions[None], "attend": attend}, ids[None])

    def _record(self, prompt: Prompt) -> media.Inputs | None:
        if not prompt.media:
            return None
        with self.towers_remembered(prompt):
            return media.record_decoder_inputs(self.model, self.decoder, media.stock_inputs(prompt, [], self.device))

    def _run_layout(
        self, layout: Layout, recorded: list[media.Inputs | None], observer: Callable[[Call], None] | None = None
    ) -> Tensor:
        ids = layout.ids[layout.grid].to(self.device)
        if any(recorded):
            pool = media.stock_inputs(Prompt(layout.ids.tolist()), [], self.device)
            inputs = media.arrange(layout, recorded, media.record_decoder_inputs(self.model, self.decoder, pool))
        else:
            inputs = {"input_ids": ids}
            if self.shared:
                inputs["position_ids"] = layout.positions[None].to(self.device)
        if self.shared:
            inputs["attend"] = Segments(layout.segments, list(map(media.prompt_rule, recorded)), observer)
        return self._run(inputs, ids)

    def _run(self, inputs: media.Inputs, ids: Tensor) -> Tensor:
        # Without a mask, transformers would read restarting positions as packed, unrelated sequences.
        inputs |= {"attention_mask": torch.ones_like(ids), "use_cache": False}
        if self.multimodal:
            return self.decoder(**inputs).last_hidden_state.flatten(0, 1)
        # Some models transform the decoder's output before their output layer, so take what reaches that layer.
        reached = []

        def intercept(states: Tensor) -> Tensor:
            reached.append(states)
            return states.new_empty(len(states), 0, head.out_features)

        head = self.model.get_output_embeddings()
        with forward_replaced(head, intercept):
            self.model(**inputs)
        return reached[0].flatten(0, 1)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


def _switch_length(config: Any) -> int | None:
    """The input length from which a model's arithmetic depends on the length of the row."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return config.floor_scale if getattr(config, "attn_temperature_tuning", False) else None
