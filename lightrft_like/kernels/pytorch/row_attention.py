"""Shared-prompt attention under any mask, with one call of SDPA for each prompt and each response."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from lightrft_like.kernels.pytorch.attention_weights import additive_mask, attention_weights
from lightrft_like.kernels.types import AttentionCall, MaskRule


class TorchRowAttention:
    """`kernels.RowAttention` describes the arguments."""

    def __init__(self, groups: list[list[int]], cached_lengths: list[int]) -> None:
        self._groups = groups
        self._key_lengths = [length for group in groups for length in group]
        self._query_lengths: list[int] = []
        for (prompt, *responses), cached in zip(groups, cached_lengths, strict=True):
            self._query_lengths += [prompt - cached, *responses]
        self._masks: dict[tuple[MaskRule, int, int], Tensor] = {}  # by rule, queries and keys

    def __call__(
        self,
        call: AttentionCall,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        prompt_rules: Sequence[MaskRule | None],
    ) -> Tensor:
        # One split, not a slice per segment: each slice's backward pass would fill a whole row with zeros.
        segments = zip(
            queries.split(self._query_lengths, 2),
            keys.split(self._key_lengths, 2),
            values.split(self._key_lengths, 2),
            strict=True,
        )
        outputs = []
        for group, prompt_rule in zip(self._groups, prompt_rules, strict=True):
            query, prompt_key, prompt_value = next(segments)
            outputs.append(self._attend(call, prompt_rule or call.rule, query, prompt_key, prompt_value))
            for _ in group[1:]:
                query, key, value = next(segments)
                key = torch.cat([prompt_key, key], 2)
                value = torch.cat([prompt_value, value], 2)
                outputs.append(self._attend(call, call.rule, query, key, value))
        return torch.cat([output.transpose(1, 2) for output in outputs], 1)

    def _attend(self, call: AttentionCall, rule: MaskRule, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """`query` [1, heads, queries, dim] holds the last tokens of the sequence in `key` [1, key heads, keys, dim]."""
        query_count, key_count = query.shape[2], key.shape[2]
        heads_per_key = query.shape[1] // key.shape[1]
        sdpa_suffices = not call.softcap and call.sinks is None
        if rule.is_causal and sdpa_suffices:
            bias = None if query_count == key_count else causal_lower_right(query_count, key_count)
            return scaled_dot_product_attention(
                query, key, value, bias, is_causal=bias is None, scale=call.scale, enable_gqa=heads_per_key > 1
            )
        # The GPU kernels that take a mask have not always taken grouped heads.
        key = key.repeat_interleave(heads_per_key, 1)
        value = value.repeat_interleave(heads_per_key, 1)
        mask = self._mask(rule, query_count, key_count, key.device)
        if sdpa_suffices:
            return scaled_dot_product_attention(query, key, value, mask, scale=call.scale)
        sinks = None if call.sinks is None else call.sinks.view(-1, 1, 1)

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            with torch.autocast(query.device.type, enabled=False):  # fused kernels keep their scores in fp32 too
                scores = query.float() @ key.float().mT
            return attention_weights(call, scores, additive_mask(mask), sinks) @ value

        if not torch.is_grad_enabled():
            return attend(query, key, value)
        # The scores grow with the square of the length, so the backward pass recomputes them.
        return checkpoint(attend, query, key, value, use_reentrant=False)

    def _mask(self, rule: MaskRule, queries: int, keys: int, device: torch.device) -> Tensor:
        """[queries, keys] of bool."""
        if (rule, queries, keys) not in self._masks:
            positions = torch.arange(keys, device=device)
            self._masks[rule, queries, keys] = rule.allows(positions[-queries:, None], positions[None, :])
        return self._masks[rule, queries, keys]
