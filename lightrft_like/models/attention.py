"""Shared-prompt attention, plugged into transformers' attention and mask interfaces. `kernels` computes it.

The model's own mask function stays the one source of sliding windows and chunks. It is evaluated on each token's index
in its own sequence (prompt + response), not on its index in the packed row.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from lightrft_like import kernels
from lightrft_like.distributed import SequenceGroup
from lightrft_like.kernels.types import AttentionCall, KeyValuePair, MaskRule

SHARED_ATTENTION = "lightrft_shared"  # our name in transformers' registries
_CAUSAL = MaskRule(causal_mask_function, is_causal=True)

# One sequence's KV cache, by attention module. Each tensor is [1, key heads, tokens, dim].
KeysAndValues = dict[nn.Module, KeyValuePair]
Attend = Callable[[AttentionCall], Tensor]  # returns [1, tokens, heads, dim]
Observer = Callable[[AttentionCall], None]
# The mask that the model made for a prompt alone, or one per layer type. Gemma 3 sees an image bidirectionally.
PromptMask = MaskRule | dict[str, MaskRule] | None


class SharedPromptAttention:
    """Attention for one pass over a row of [prompt][response]...[response] groups."""

    def __init__(
        self,
        groups: list[list[int]],
        prompt_masks: list[PromptMask],
        cached_prompts: list[KeysAndValues | None],
        observer: Observer | None = None,
    ) -> None:
        """The three lists have an entry per group. A group is its prompt's length, then its responses' lengths.

        Of a prompt whose keys and values are cached, the row holds only the last token. `observer` sees every layer's
        call; the engine fills its KV cache that way.
        """
        self._groups = groups
        self._prompt_masks = prompt_masks
        self._cached_prompts = cached_prompts
        self._observer = observer
        self._cached_lengths = [
            group[0] - 1 if cached else 0 for group, cached in zip(groups, cached_prompts, strict=True)
        ]
        self._attention = kernels.RowAttention(groups, self._cached_lengths)

    def attend(self, call: AttentionCall) -> Tensor:
        if self._observer:
            self._observer(call)
        keys, values = call.key, call.value
        if any(self._cached_lengths):
            keys = self._with_cached(keys, call.module, 0)
            values = self._with_cached(values, call.module, 1)
        layer: Any = call.module
        prompt_rules = [
            mask[layer.config.layer_types[layer.layer_idx]] if isinstance(mask, dict) else mask
            for mask in self._prompt_masks
        ]
        return self._attention(call, keys, values, prompt_rules)

    def _with_cached(self, row: Tensor, module: nn.Module, index_in_pair: int) -> Tensor:
        """Puts each group's cached keys (index 0) or values (1) before its part of `row` [1, heads, tokens, dim]."""
        lengths = [sum(group) - cached for group, cached in zip(self._groups, self._cached_lengths, strict=True)]
        pieces = []
        for cached, length, new in zip(self._cached_prompts, self._cached_lengths, row.split(lengths, 2), strict=True):
            if cached:
                pieces.append(cached[module][index_in_pair][:, :, :length])
            pieces.append(new)
        return torch.cat(pieces, 2)


def sequence_parallel(ranks: SequenceGroup, attend: Attend) -> Attend:
    """Ulysses: an all-to-all gives each rank all tokens of some heads. It attends, and a second one undoes that."""

    def attend_in_parallel(call: AttentionCall) -> Tensor:
        tensors = [call.query, call.key, call.value]
        heads = call.query.shape[1]
        padding = -heads % ranks.size
        if call.key.shape[1] % ranks.size:  # give each query head its own keys, and pad to a multiple of the ranks
            tensors = [tensor.repeat_interleave(heads // tensor.shape[1], 1) for tensor in tensors]
            tensors = [pad(tensor, (0, 0, 0, 0, 0, padding)) for tensor in tensors]
        sinks = call.sinks
        if sinks is not None:
            sinks = pad(sinks, (0, padding)).chunk(ranks.size)[ranks.rank]
        query, key, value = map(ranks.exchange, tensors)
        output = attend(replace(call, query=query, key=key, value=value, sinks=sinks))
        return ranks.exchange(output)[:, :, :heads]

    return attend_in_parallel


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: MaskRule | None,
    *,
    attend: Attend,  # a keyword argument of the model's forward pass, so that gradient checkpointing replays it
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # transformers' name for attention sinks
    **_: Any,
) -> tuple[Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return attend(AttentionCall(module, query, key, value, attention_mask or _CAUSAL, scale, softcap, s_aux)), None


def _mask(*, mask_function: Callable[..., Tensor], **_: Any) -> MaskRule:
    return MaskRule(mask_function, is_causal=mask_function is causal_mask_function)


AttentionInterface.register(SHARED_ATTENTION, _attention)
# Without a mask function under the same name, transformers would silently pass no mask at all.
AttentionMaskInterface.register(SHARED_ATTENTION, _mask)
