"""Shared-prompt attention, plugged into transformers' attention and mask interfaces.

The model's own mask function stays the one source of windows and chunks. It is evaluated on each token's index
in its own sequence (prompt + response), not on its index in the packed row.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from lightrft_like import kernels
from lightrft_like.distributed import SequenceGroup
from lightrft_like.models import flash

SHARED_ATTENTION = "lightrft_shared"


@dataclass(frozen=True)
class MaskRule:
    """Stands where a model expects its mask tensor, which would be quadratic in the row."""

    function: Callable[..., Tensor] = causal_mask_function

    def allows(self, queries: Tensor, keys: Tensor) -> Tensor:
        zero = queries.new_zeros(())
        return self.function(zero, zero, queries, keys)

    def __getitem__(self, slices: tuple[slice, ...]) -> "MaskRule":
        """Gemma 4 slices its mask, without effect where there is no cache."""
        if any(part.start or part.stop is not None for part in slices):
            raise TypeError("the model cuts its attention mask")
        return self


@dataclass(frozen=True)
class Call:
    """One layer's request for attention over a row."""

    module: nn.Module
    query: Tensor  # [1, heads, tokens, dim]
    key: Tensor  # [1, key heads, tokens, dim]
    value: Tensor
    rule: MaskRule
    scale: float
    softcap: float | None
    sinks: Tensor | None  # [heads]: a learned logit that takes probability and has no value

    @property
    def plain(self) -> bool:
        """Whether it is causal attention and no more, as fused kernels compute it."""
        return _causal(self.rule) and not self.softcap and self.sinks is None and self.key.shape == self.value.shape

    @property
    def suits_cpu_kernel(self) -> bool:
        return kernels.serve(self.query, self.key, self.value) and self.key.shape[3] <= kernels.MAX_DIM

    def probabilities(self, scores: Tensor, bias: Tensor, sinks: Tensor | None) -> Tensor:
        """Softmax over the last axis of unscaled fp32 `scores`; `sinks` is `self.sinks`, shaped to broadcast."""
        if self.softcap:
            scores = torch.tanh(scores * (self.scale / self.softcap))
        scores = torch.add(bias, scores, alpha=self.softcap or self.scale)
        if sinks is None:
            return scores.softmax(-1).to(self.value.dtype)
        scores = torch.cat([scores, sinks.float().expand(*scores.shape[:-1], 1)], -1)
        return scores.softmax(-1)[..., :-1].to(self.value.dtype)


def _causal(rule: object) -> bool:
    return isinstance(rule, MaskRule) and rule.function is causal_mask_function


def bias_of(allowed: Tensor) -> Tensor:
    return torch.where(allowed, 0.0, -torch.inf)


KeysAndValues = dict[nn.Module, tuple[Tensor, Tensor]]  # by layer
Attend = Callable[[Call], Tensor]  # -> [1, tokens, heads, dim]


@dataclass
class Segments:
    """Attention over a row of [prompt][response]...[response] groups, one segment at a time."""

    groups: list[list[int]]  # each: the prompt's length, then its responses' lengths
    # Per group, the masks that the model made for the prompt alone (Gemma 3 sees an image bidirectionally).
    prompt_rules: list[MaskRule | dict[str, MaskRule] | None]
    # Per group, what an earlier pass made of the prompt. The row then holds the prompt's last token only.
    earlier: list[KeysAndValues | None]
    observer: Callable[[Call], None] | None = None  # the engine takes its keys and values from here
    _masks: dict[tuple[MaskRule, int, int], Tensor] = field(default_factory=dict)
    _spans: flash.Spans | None = None
    _table: Tensor | None = None

    def __call__(self, call: Call) -> Tensor:
        if self.observer:
            self.observer(call)
        absent = [(group[0] - 1) * bool(own) for group, own in zip(self.groups, self.earlier, strict=True)]
        keys, values = self._completed(call, absent) if any(absent) else (call.key, call.value)
        # Under autocast, rotary embeddings leave queries and keys in fp32 and values in bf16.
        queries, keys = call.query.to(values.dtype), keys.to(values.dtype)
        if call.plain and all(map(_causal, filter(None, self.prompt_rules))):
            if not any(absent) and (kernel := flash.kernel_for(queries, values)):
                self._spans = self._spans or flash.Spans.of(self.groups, values.device)
                return self._spans.attend(kernel, queries, keys, values, call.scale)
            if call.suits_cpu_kernel:
                self._table = kernels.attention.table_of(self.groups, absent) if self._table is None else self._table
                return kernels.attention.RowAttention.apply(queries, keys, values, self._table, call.scale)
        lengths = [length for group in self.groups for length in group]
        asking = [n for group, skip in zip(self.groups, absent, strict=True) for n in (group[0] - skip, *group[1:])]
        # One split, not a slice per segment: each slice's backward pass would fill a whole row with zeros.
        pieces = zip(queries.split(asking, 2), keys.split(lengths, 2), values.split(lengths, 2), strict=True)
        outputs = []
        for group, rule in zip(self.groups, self.prompt_rules, strict=True):
            if isinstance(rule, dict):
                layer: Any = call.module
                rule = rule[layer.config.layer_types[layer.layer_idx]]
            query, prompt_key, prompt_value = next(pieces)
            outputs.append(self._attend(call, rule or call.rule, query, prompt_key, prompt_value))
            for _ in group[1:]:
                query, key, value = next(pieces)
                key, value = torch.cat([prompt_key, key], 2), torch.cat([prompt_value, value], 2)
                outputs.append(self._attend(call, call.rule, query, key, value))
        return torch.cat([output.transpose(1, 2) for output in outputs], 1)

    def _completed(self, call: Call, absent: list[int]) -> tuple[Tensor, Tensor]:
        """Keys and values for every token of the groups."""
        lengths = [sum(group) - skip for group, skip in zip(self.groups, absent, strict=True)]

        def join(side: int, row: Tensor) -> Tensor:
            pieces = []
            for own, skip, piece in zip(self.earlier, absent, row.split(lengths, 2), strict=True):
                pieces += [own[call.module][side][:, :, :skip], piece] if own else [piece]
            return torch.cat(pieces, 2)

        return join(0, call.key), join(1, call.value)

    def _attend(self, call: Call, rule: MaskRule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The queries are the last tokens of the keys' sequence."""
        queries, keys = query.shape[2], key.shape[2]
        explicit = call.softcap or call.sinks is not None
        if _causal(rule) and not explicit:
            bias = None if queries == keys else causal_lower_right(queries, keys)
            grouped = query.shape[1] != key.shape[1]
            return scaled_dot_product_attention(
                query, key, value, bias, 0.0, bias is None, scale=call.scale, enable_gqa=grouped
            )
        # The GPU kernels that take a mask have not always taken grouped heads.
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
        mask = self._mask(rule, queries, keys, key.device)
        if not explicit:
            return scaled_dot_product_attention(query, key, value, mask, scale=call.scale)
        sinks = None if call.sinks is None else call.sinks.view(-1, 1, 1)

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            with torch.autocast(query.device.type, enabled=False):  # fused kernels keep their scores in fp32 too
                scores = query.float() @ key.float().mT
            return call.probabilities(scores, bias_of(mask), sinks) @ value

        if not torch.is_grad_enabled():
            return attend(query, key, value)
        return checkpoint(attend, query, key, value, use_reentrant=False)  # scores grow with the square of the length

    def _mask(self, rule: MaskRule, queries: int, keys: int, device: torch.device) -> Tensor:
        if (rule, queries, keys) not in self._masks:
            index = torch.arange(keys, device=device)
            self._masks[rule, queries, keys] = rule.allows(index[-queries:, None], index[None, :])
        return self._masks[rule, queries, keys]


def across(ranks: SequenceGroup, attend: Attend) -> Attend:
    """Ulysses: each rank trades its slice of the tokens for a slice of the heads, attends, and trades back."""

    def run(call: Call) -> Tensor:
        tensors, heads, sinks = [call.query, call.key, call.value], call.query.shape[1], call.sinks
        spare = -heads % ranks.size
        if call.key.shape[1] % ranks.size:  # give each query head its own keys, and pad to a multiple of the ranks
            tensors = [pad(t.repeat_interleave(heads // t.shape[1], 1), (0, 0, 0, 0, 0, spare)) for t in tensors]
        if sinks is not None:
            sinks = pad(sinks, (0, spare)).chunk(ranks.size)[ranks.rank]
        query, key, value = map(ranks.exchange, tensors)
        return ranks.exchange(attend(replace(call, query=query, key=key, value=value, sinks=sinks)))[:, :, :heads]

    return run


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: MaskRule | None,
    *,
    attend: Attend,  # travels as a keyword argument, which activation checkpointing replays
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return attend(Call(module, query, key, value, attention_mask or MaskRule(), scale, softcap, s_aux)), None


def _mask(*, mask_function: Callable[..., Tensor], **_: Any) -> MaskRule:
    return MaskRule(mask_function)


AttentionInterface.register(SHARED_ATTENTION, _attention)
# Without a mask function under the same name, transformers would silently pass no mask at all.
AttentionMaskInterface.register(SHARED_ATTENTION, _mask)
