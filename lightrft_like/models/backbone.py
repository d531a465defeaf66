"""A stock model up to its output layer, run on groups of samples."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from lightrft_like.data.types import Prompt
from lightrft_like.distributed import SequenceGroup
from lightrft_like.errors import UserError
from lightrft_like.models import experts, media
from lightrft_like.models.attention import SHARED_ATTENTION, Attend, Call, KeysAndValues, Segments, across
from lightrft_like.models.batching import Layout, MicroBatch, Packer, fed, filler
from lightrft_like.models.hooks import attribute_set, forward_replaced
from lightrft_like.models.trunk import reused

# How samples are laid out: a group in one row; a padded row each; or, where a model's mask depends on its media and
# cannot be shared, one sample to a pass.
Path = Literal["shared", "padded", "single"]
_LAST_NORMS = ("norm", "ln_f", "norm_f", "final_norm", "final_layer_norm", "final_layernorm", "layer_norm", "ln_out")


class Backbone(nn.Module):
    """Always in eval mode, which switches off every kind of dropout and routing noise at once."""

    def __init__(self, model: Any, multimodal: bool) -> None:
        super().__init__()
        self.model = model.eval()
        self.multimodal = multimodal
        self.path: Path = "padded"
        self.sequence: SequenceGroup | None = None
        self.text_config = self.decoder.config if multimodal else model.config
        self._stock_attention = self.text_config._attn_implementation
        self.fixed_towers: dict[str, nn.Module] = {}  # those whose outputs can be reused
        self.trunk: tuple[nn.Module, ...] = ()  # the frozen layers below those that train
        # Prefills with their graphs, which stand for the prompts in the next update. A change of weights voids them.
        self.prefills: dict[Hashable, tuple[media.Inputs | None, KeysAndValues]] = {}
        self.token_bytes = 0  # of activations in a training pass; measured on a GPU only
        self._recomputes = False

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
        return Packer(
            self.shared, 1 if self.path == "single" else _switch_length(self.text_config), not self.fixed_towers
        )

    @property
    def shared(self) -> bool:
        return self.path == "shared"

    def take(self, path: Path) -> None:
        self.path = path
        self.text_config._attn_implementation = SHARED_ATTENTION if self.shared else self._stock_attention

    @contextmanager
    def stock(self) -> Iterator[Any]:
        """The model exactly as transformers loaded it."""
        with attribute_set(self.text_config, "_attn_implementation", self._stock_attention):
            yield self.model

    def stock_inputs(self, prompt: Prompt, continuation: list[int]) -> media.Inputs:
        return media.stock_inputs(prompt, continuation, self.device)

    def drop_head(self) -> int:
        """For a model with another head. Returns the width of the states."""
        head = self.model.get_output_embeddings()
        # The output layer never runs, though some models look at its dtype. If tied, the embedding keeps the tensor.
        del head.weight
        head.weight, head.bias = torch.empty(0), None
        return head.in_features

    def freeze_towers(self) -> None:
        self.fixed_towers = self.towers
        if not self.fixed_towers:
            raise UserError("model.freeze_towers has no effect: this model has no vision or audio tower")
        for tower in self.fixed_towers.values():
            tower.requires_grad_(False)

    def freeze_trunk(self, trained: int) -> None:
        """All but the decoder's top layers, its last norm, and an output layer that is not tied to the embeddings."""
        inside = set(self.decoder.modules())
        layers = [layer for layer in self.layers if layer in inside]
        if trained >= len(layers):
            raise UserError(f"model.train_layers: the decoder has {len(layers)} layers that can be told apart")
        norms = [part for name, part in self.decoder.named_children() if name in _LAST_NORMS]
        head, embeddings = self.model.get_output_embeddings(), self.model.get_input_embeddings()
        self.model.requires_grad_(False)
        for part in [*layers[-trained:], *norms, *[head] * (head.weight is not embeddings.weight)]:
            part.requires_grad_(True)
        self.fixed_towers = self.towers
        if not getattr(self.text_config, "num_kv_shared_layers", 0):  # there, top layers read lower ones' keys
            self.trunk = tuple(layers[:-trained])

    def towers_remembered(self, prompt: Prompt) -> AbstractContextManager[None]:
        return media.remembering(self.fixed_towers, prompt.tower_outputs, self.model.name_or_path)

    def checkpoint_layers(self) -> None:
        """transformers' own switch works in training mode only."""
        if not self.layers:
            raise UserError("model.gradient_checkpointing: this architecture does not support it")
        self._recomputes = True
        # Each layer's input stays, and one layer is whole at a time, beside its gradients.
        inputs = 4 * self.model.get_input_embeddings().weight.shape[1] * len(self.layers)
        self.token_bytes = min(self.token_bytes, inputs + 3 * self.token_bytes // len(self.layers))
        for layer in self.layers:
            layer.forward = partial(_checkpointed, layer.forward)

    def spread_over(self, ranks: SequenceGroup | None) -> None:
        if ranks and (not self.shared or self.packer.switch_length):
            raise UserError("strategy.sequence_parallel needs shared-prompt attention that ignores the row's length")
        self.sequence = ranks

    def forward(self, batch: MicroBatch, with_imbalance: bool = False) -> "Predictors":
        ranks, device = self.sequence, self.device
        if ranks and (
            spare := -sum(len(g.prompt.ids) + sum(len(fed(r)) for r in g.rollouts) for g in batch) % ranks.size
        ):
            batch = [*batch, filler(spare)]
        layout = Layout.of(batch, self.shared)
        size, first = layout.grid.numel(), 0
        if ranks:
            layout = replace(layout, grid=layout.grid.chunk(ranks.size, 1)[ranks.rank])
            first = size // ranks.size * ranks.rank
        room = size - len(batch[0].prompt.ids) if self.path == "single" else 0
        take = self.prefills.pop if torch.is_grad_enabled() else self.prefills.get  # a graph serves one backward pass
        kept = [take(_key(g.prompt), None) if self.prefills and not with_imbalance else None for g in batch]
        if any(kept):
            layout = layout.without_prompts(list(map(bool, kept)))
        recorded = [own[0] if own else self._record(g.prompt, room) for g, own in zip(batch, kept, strict=True)]
        options = {"output_router_logits": True} if with_imbalance else {}
        inputs = self._inputs(layout, recorded, ranks, earlier=[own[1] if own else None for own in kept]) | options
        reusable = self.trunk and self.shared and not (ranks or with_imbalance)
        with reused(self.trunk, batch, self.model.name_or_path) if reusable else nullcontext():
            states, output = self._run(inputs)
        places = layout.predictors.to(device) - first
        own = ((places >= 0) & (places < len(states))).nonzero()[:, 0]

        def whole(values: Tensor, places: Tensor = own, length: int = len(places)) -> Tensor:
            return ranks.assemble(values, places, length) if ranks else values

        imbalance = states.new_zeros((), dtype=torch.float32)
        if with_imbalance:
            routed = experts.routing(output.router_logits, self.text_config.num_experts_per_tok)
            routed = whole(routed, first + torch.arange(len(states), device=device), size)
            imbalance = experts.imbalance(routed, layout.samples)
        return Predictors(states[places[own]], layout.targets.to(device)[own], whole, imbalance)

    def prefill(
        self, batch: MicroBatch, observer: Callable[[Call], None], keep: bool = False
    ) -> tuple[Tensor, list[int]]:
        """For rollouts that are read at their end: each one's last state, and the position that follows it.

        With `keep`, the batch is one bare prompt, and the pass joins `prefills`.
        """
        layout, calls = Layout.of(batch, shared=True), list[Call]()

        def observe(call: Call) -> None:
            if keep:
                calls.append(call)
            with torch.no_grad():
                observer(call)

        with torch.set_grad_enabled(keep):
            recorded = [self._record(group.prompt) for group in batch]
            states, _ = self._run(self._inputs(layout, recorded, observer=observe))
        seen = {call.module: (call.key, call.value) for call in calls}
        if keep and len(seen) == len(calls):  # a layer that runs twice could not tell its two visits apart
            self.prefills[_key(batch[0].prompt)] = recorded[0], seen
        starts = [media.next_position(own, len(group.prompt.ids)) for own, group in zip(recorded, batch, strict=True)]
        return states[layout.predictors], [
            at + len(fed(r)) for at, g in zip(starts, batch, strict=True) for r in g.rollouts
        ]

    def resume(
        self, pieces: Sequence[tuple[KeysAndValues, list[int], int]], observer: Callable[[Call], None]
    ) -> Tensor:
        """The last state of each sequence, given its keys and values, its new ids and the first one's position."""
        lengths = [len(ids) for _, ids, _ in pieces]
        known = [next(iter(cached.values()))[0].shape[2] for cached, *_ in pieces]
        groups = [[before + 1, *[new - 1] * (new > 1)] for before, new in zip(known, lengths, strict=True)]
        attend = Segments(groups, [None] * len(groups), [cached for cached, *_ in pieces], observer).__call__
        row = [(token, first + index) for _, ids, first in pieces for index, token in enumerate(ids)]
        ids, positions = torch.tensor(row, device=self.device).T
        return self.decode(ids, positions, attend)[[end - 1 for end in itertools.accumulate(lengths)]]

    @property
    def can_keep_prefills(self) -> bool:
        return not (self.sequence or self.trunk or self._recomputes or self.packer.switch_length)

    def decode(self, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Tokens that follow what is cached, side by side in one row."""
        return self._run({"input_ids": ids[None], "position_ids": positions[None], "attend": attend})[0]

    def _record(self, prompt: Prompt, room: int = 0) -> media.Inputs | None:
        """`room` blank tokens follow the prompt, so that the model's masks cover a response too."""
        if not prompt.media:
            return None
        with self.towers_remembered(prompt):
            return media.record_decoder_inputs(
                self.model, self.decoder, media.stock_inputs(prompt, [0] * room, self.device)
            )

    def _inputs(
        self,
        layout: Layout,
        recorded: list[media.Inputs | None],
        ranks: SequenceGroup | None = None,
        observer: Callable[[Call], None] | None = None,
        earlier: list[KeysAndValues | None] | None = None,
    ) -> media.Inputs:
        if any(recorded):
            pool = media.stock_inputs(Prompt(layout.ids.tolist()), [], self.device)
            text = media.record_decoder_inputs(self.model, self.decoder, pool)
            if self.path == "single" and recorded[0]:
                inputs = media.answered(recorded[0], text, layout.segments[0][0])
            else:
                inputs = media.arrange(layout, recorded, text)
        else:
            inputs = {"input_ids": layout.ids[layout.grid].to(self.device)}
            if self.shared:
                inputs["position_ids"] = layout.positions[layout.grid].to(self.device)
        if self.shared:
            # A bound method is opaque to the sharding back ends, which copy any dataclass among a layer's arguments.
            rules = list(map(media.prompt_rule, recorded))
            attend = Segments(layout.segments, rules, earlier or [None] * len(rules), observer).__call__
            inputs["attend"] = across(ranks, attend) if ranks else attend
        return inputs

    def _run(self, inputs: media.Inputs) -> tuple[Tensor, Any]:
        """The states, [tokens, hidden], and the model's own output."""
        tokens = inputs["inputs_embeds" if "inputs_embeds" in inputs else "input_ids"]
        # Without a mask, transformers would read restarting positions as packed, unrelated sequences.
        inputs = {"attention_mask": tokens.new_ones(tokens.shape[:2], dtype=torch.long), **inputs, "use_cache": False}
        if self.multimodal:
            output = self.decoder(**inputs)
            return output.last_hidden_state.flatten(0, 1), output
        return self.before_head(inputs)

    def before_head(self, inputs: media.Inputs) -> tuple[Tensor, Any]:
        """Some models transform the decoder's output before their output layer, so take what reaches that layer."""
        reached = []

        def intercept(states: Tensor) -> Tensor:
            reached.append(states)
            return states.new_empty(len(states), 0, head.out_features)

        head = self.model.get_output_embeddings()
        with forward_replaced(head, intercept):
            output = self.model(**inputs)
        return reached[0].flatten(0, 1), output


@dataclass
class Predictors:
    """The states that predict a micro-batch's trained tokens; under sequence parallelism, this rank's share."""

    states: Tensor  # [trained, hidden]
    targets: Tensor  # [trained]
    whole: Callable[[Tensor], Tensor]  # a number for each of this rank's tokens -> one for each of the batch's
    imbalance: Tensor  # the experts' loss, summed over samples


def _key(prompt: Prompt) -> Hashable:
    """A text prompt reaches the update as a copy."""
    return prompt if prompt.media else tuple(prompt.ids)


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
