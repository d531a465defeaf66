"""The KV cache. It has two preallocated parts: a slot per prompt, which a group shares, and a slot per response."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightrft_like import kernels
from lightrft_like.kernels.types import AttentionCall, DecodeBatch, DecodeShape, KeyValuePair
from lightrft_like.models.attention import Attend, KeysAndValues, Observer


@dataclass(frozen=True)
class Capacity:
    prompts: int
    prompt_tokens: int
    sequences: int
    new_tokens: int


class PrefillGroup(NamedTuple):
    """One group of a prefill row: a prefix, and the requests that continue it. Each request fills one prompt slot."""

    prefix: int | KeysAndValues  # its length in the row, or its keys and values if they come from the prefix cache
    requests: Sequence[tuple[int, int]]  # each one's prompt slot, and its tokens that follow the prefix in the row


class KVCache:
    """Layers are numbered in the order in which they attend, which needs no knowledge of the architecture."""

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self.capacity = capacity
        self.device = device
        # Per layer. The first prefill allocates the tensors, once it has shown their shapes.
        self._modules: list[nn.Module] = []
        self._prompts: list[KeyValuePair] = []  # [prompts, key heads, prompt tokens, dim]
        self._responses: list[KeyValuePair] = []  # [sequences, key heads, new tokens, dim]

    def prefill_writer(self, groups: Sequence[PrefillGroup]) -> Observer:
        """An observer for one prefill pass, which copies each layer's keys and values to the prompt slots."""
        segment_lengths = []
        for group in groups:
            if isinstance(group.prefix, int):
                segment_lengths.append(group.prefix)
            segment_lengths += [length for _, length in group.requests]
        layers = itertools.count()

        def write(call: AttentionCall) -> None:
            layer = next(layers)
            if layer == len(self._prompts):
                self._allocate_layer(call)
            # Keys are rounded to the values' dtype, as training rounds them.
            for index_in_pair, row in enumerate((call.key.to(call.value.dtype), call.value)):
                cache = self._prompts[layer][index_in_pair]
                segments = iter(row[0].split(segment_lengths, 1))  # each [key heads, tokens, dim]
                for source, requests in groups:
                    prefix = next(segments) if isinstance(source, int) else source[call.module][index_in_pair][0]
                    prefix_length = prefix.shape[1]
                    for slot, length in requests:
                        cache[slot, :, :prefix_length] = prefix
                        cache[slot, :, prefix_length : prefix_length + length] = next(segments)

        return write

    def _allocate_layer(self, call: AttentionCall) -> None:
        def allocate(slots: int, tokens: int) -> KeyValuePair:
            key, value = call.key, call.value
            keys = key.new_zeros(slots, key.shape[1], tokens, key.shape[3], dtype=kernels.key_cache_dtype(value))
            return keys, value.new_zeros(slots, value.shape[1], tokens, value.shape[3])

        self._modules.append(call.module)
        self._prompts.append(allocate(self.capacity.prompts, self.capacity.prompt_tokens))
        self._responses.append(allocate(self.capacity.sequences, self.capacity.new_tokens))

    def decode_attention(self, batch: DecodeBatch) -> Attend:
        """The attention function for one decode step. It appends each layer's new keys and values to the cache."""
        attention = kernels.DecodeAttention(batch)
        layers = itertools.count()

        def attend(call: AttentionCall) -> Tensor:
            layer = next(layers)
            return attention(call, self._prompts[layer], self._responses[layer])

        if torch.is_autocast_enabled(self.device.type):  # autocast would compute the scores in bf16
            return torch.autocast(self.device.type, enabled=False)(attend)
        return attend

    def copy_sequence(
        self, prompt_slot: int, prompt_length: int, response_slot: int, response_length: int
    ) -> KeysAndValues | None:
        """One sequence's keys and values by module. None if a module attends twice, and would need two entries."""
        if len(set(self._modules)) < len(self._modules):
            return None

        def join(prompts: Tensor, responses: Tensor) -> Tensor:
            parts = [prompts[prompt_slot, :, :prompt_length], responses[response_slot, :, :response_length]]
            return torch.cat(parts, 1)[None]

        return {
            module: (join(prompts[0], responses[0]), join(prompts[1], responses[1]))
            for module, prompts, responses in zip(self._modules, self._prompts, self._responses, strict=True)
        }

    def move_responses(self, sources: list[int], targets: list[int], tokens: int) -> None:
        """Copies the first `tokens` of each source slot to its target slot."""
        source, target = (torch.tensor(slots, device=self.device) for slots in (sources, targets))
        for cache in itertools.chain.from_iterable(self._responses):
            cache[target, :, :tokens] = cache[source, :, :tokens]

    def rounded_up(self, shape: DecodeShape) -> DecodeShape:
        """One of a few shapes that cover `shape` and fit the cache, so that few CUDA graphs are needed."""
        capacity = self.capacity
        return DecodeShape(
            sequences=min(_next_bucket(shape.sequences, smallest=64, growth=4), capacity.sequences),
            prompts=capacity.prompts,
            group_size=shape.group_size,
            prompt_tokens=capacity.prompt_tokens,
            response_tokens=min(_next_bucket(shape.response_tokens, smallest=256, growth=2), capacity.new_tokens),
        )


def _next_bucket(size: int, smallest: int, growth: int) -> int:
    bucket = smallest
    while bucket < size:
        bucket *= growth
    return bucket
