"""Decode attention under any mask, with fixed shapes and no host sync, so that a CUDA graph can hold it.

The queries of one prompt's samples are gathered side by side, so that the prompt's keys and values are read once.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lightrft_like.kernels.pytorch.attention_weights import additive_mask, attention_weights
from lightrft_like.kernels.types import AttentionCall, DecodeBatch, KeyValuePair, MaskRule


class _Indices(NamedTuple):
    new_tokens: Tensor  # [sequences * key heads]: the new token's offset in the responses' KV cache
    to_groups: Tensor  # [prompts * key heads * group size]: reorders from sequences to groups
    to_sequences: Tensor  # [sequences * key heads]: reorders back


class TorchDecodeAttention:
    """`kernels.DecodeAttention` describes the arguments."""

    def __init__(self, batch: DecodeBatch) -> None:
        self._batch = batch
        self._masks: dict[MaskRule, Tensor] = {}
        self._indices: dict[int, _Indices] = {}  # by the number of key heads

    def __call__(self, call: AttentionCall, prompts: KeyValuePair, responses: KeyValuePair) -> Tensor:
        shape = self._batch.shape
        key_heads = call.key.shape[1]
        if key_heads not in self._indices:
            self._indices[key_heads] = self._make_indices(key_heads, responses[0].shape[2])
        if call.rule not in self._masks:
            self._masks[call.rule] = self._make_mask(call.rule)
        indices = self._indices[key_heads]

        # From here on, slots and key heads are one axis, the batch axis of `bmm`: [slots * key heads, tokens, dim].
        keys, values = (cache.flatten(0, 1) for cache in responses)
        prompt_keys, prompt_values = (
            cache.flatten(0, 1)[: shape.prompts * key_heads, : shape.prompt_tokens] for cache in prompts
        )

        def by_sequence(tensor: Tensor, dtype: torch.dtype) -> Tensor:
            """[1, heads, sequences, dim] -> [sequences * heads, dim], rounded to the values' dtype as in training."""
            return tensor.transpose(1, 2).reshape(-1, tensor.shape[3]).to(values.dtype).to(dtype)

        def per_prompt(product: Callable[[Tensor, Tensor], Tensor], left: Tensor, right: Tensor) -> Tensor:
            """Multiplies each sequence's rows of `left` with its prompt's matrix in `right`."""
            grouped = left.index_select(0, indices.to_groups).view(len(right), -1, left.shape[2])
            result = product(grouped, right)
            return result.view(-1, left.shape[1], result.shape[2]).index_select(0, indices.to_sequences)

        keys.flatten(0, 1).index_copy_(0, indices.new_tokens, by_sequence(call.key, keys.dtype))
        values.flatten(0, 1).index_copy_(0, indices.new_tokens, by_sequence(call.value, values.dtype))

        rows = shape.sequences * key_heads
        query = by_sequence(call.query, keys.dtype).view(rows, -1, keys.shape[2])  # [rows, heads per key head, dim]
        prompt_scores = per_prompt(_fp32_scores, query, prompt_keys)
        response_scores = _fp32_scores(query, keys[:rows, : shape.response_tokens])
        scores = torch.cat([prompt_scores, response_scores], 2).unflatten(0, (shape.sequences, key_heads))
        sinks = None if call.sinks is None else call.sinks.view(key_heads, -1, 1)
        weights = attention_weights(call, scores, self._masks[call.rule], sinks).flatten(0, 1)
        prompt_weights, response_weights = weights.split([shape.prompt_tokens, shape.response_tokens], 2)
        output = per_prompt(torch.bmm, prompt_weights, prompt_values)
        output.baddbmm_(response_weights, values[:rows, : shape.response_tokens])
        return output.view(1, shape.sequences, -1, values.shape[2])

    def _make_mask(self, rule: MaskRule) -> Tensor:
        """[sequences, 1, 1, prompt tokens + response tokens], to be added to the scores."""
        shape = self._batch.shape
        prompt_lengths = self._batch.prompt_lengths[:, None]
        response_lengths = self._batch.response_lengths[:, None]
        columns = torch.arange(shape.prompt_tokens + shape.response_tokens, device=prompt_lengths.device)[None]
        in_prompt = columns < shape.prompt_tokens
        response_columns = columns - shape.prompt_tokens
        key_positions = torch.where(in_prompt, columns, response_columns + prompt_lengths)
        holds_token = torch.where(in_prompt, columns < prompt_lengths, response_columns <= response_lengths)
        allowed = holds_token & rule.allows(prompt_lengths + response_lengths, key_positions)
        return additive_mask(allowed)[:, None, None]

    def _make_indices(self, key_heads: int, response_capacity: int) -> _Indices:
        batch = self._batch
        sequences, group_size = batch.shape.sequences, batch.shape.group_size
        heads = torch.arange(key_heads, device=batch.prompt_slots.device)
        rows = torch.arange(sequences * key_heads, device=heads.device)
        new_tokens = rows * response_capacity + batch.response_lengths[:, None].expand(sequences, key_heads).flatten()
        to_groups = batch.sequences_by_group.view(-1, 1, group_size) * key_heads + heads[:, None]
        to_sequences = (batch.prompt_slots[:, None] * key_heads + heads) * group_size + batch.indices_in_group[:, None]
        return _Indices(new_tokens, to_groups.flatten(), to_sequences.flatten())


def _fp32_scores(queries: Tensor, keys: Tensor) -> Tensor:
    """[batch, queries, dim] and [batch, keys, dim] -> [batch, queries, keys] in fp32."""
    if keys.dtype == torch.float32:
        return torch.bmm(queries, keys.mT)
    return torch.bmm(queries, keys.mT, out_dtype=torch.float32)
