"""Keys and values for decoding: each prompt's once, each response's beside it."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightrft_like import kernels
from lightrft_like.models.attention import Attend, Call, KeysAndValues, MaskRule, bias_of


@dataclass(frozen=True)
class Capacity:
    prompts: int
    prompt_tokens: int
    sequences: int
    new_tokens: int


@dataclass(frozen=True)
class Extent:
    """The part of the cache that a decoding step reads."""

    rows: int
    prompts: int
    width: int  # samples of a prompt
    shared: int  # tokens of a prompt
    own: int  # tokens of a response


def key_dtype(values: Tensor) -> torch.dtype:
    """bf16 is too coarse for large scores, and only a GPU gives fp32 products of bf16 factors."""
    return values.dtype if values.is_cuda else torch.float32


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    if keys.dtype == torch.float32:
        return torch.bmm(queries, keys.mT)
    return torch.bmm(queries, keys.mT, out_dtype=torch.float32)


class Cache:
    """Layers are numbered in the order in which they attend, which needs nothing of the architecture."""

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self.capacity, self.device = capacity, device
        self._modules: list[nn.Module] = []
        self._prompts: list[list[Tensor]] = []  # per layer, keys and values: [prompts, key heads, tokens, dim]
        self._responses: list[list[Tensor]] = []  # [sequences, key heads, new tokens, dim]

    def writer(self, groups: Sequence[tuple[int | KeysAndValues, Sequence[tuple[int, int]]]]) -> Callable[[Call], None]:
        """Stores one prefill row. A group is a prompt, and the slots that it goes to, each with the number of tokens
        that follow it there. The prompt is given by its length in the row, or as keys and values from elsewhere."""
        lengths = [n for first, slots in groups for n in (first, *(own for _, own in slots)) if isinstance(n, int)]
        layers = itertools.count()

        def write(call: Call) -> None:
            layer, pair = next(layers), (call.key.to(call.value.dtype), call.value)
            if layer == len(self._prompts):
                self._add_layer(call)
            for side, (store, tensor) in enumerate(zip(self._prompts[layer], pair, strict=True)):
                pieces = iter(tensor[0].split(lengths, 1))
                for first, slots in groups:
                    prompt = next(pieces) if isinstance(first, int) else first[call.module][side][0]
                    length = prompt.shape[1]
                    for slot, begun in slots:
                        store[slot, :, :length] = prompt
                        store[slot, :, length : length + begun] = next(pieces)

        return write

    def _add_layer(self, call: Call) -> None:
        size, sides = self.capacity, ((call.key, key_dtype(call.value)), (call.value, call.value.dtype))
        self._modules.append(call.module)
        for stores, rows, tokens in (
            (self._prompts, size.prompts, size.prompt_tokens),
            (self._responses, size.sequences, size.new_tokens),
        ):
            stores.append([t.new_zeros(rows, t.shape[1], tokens, t.shape[3], dtype=dtype) for t, dtype in sides])

    def copy_of(self, slot: int, length: int, row: int, age: int) -> KeysAndValues | None:
        """One sequence's keys and values, unless a layer attends twice and so cannot name them."""
        if len(set(self._modules)) < len(self._modules):
            return None

        def join(prompts: Tensor, responses: Tensor) -> Tensor:
            return torch.cat([prompts[slot, :, :length], responses[row, :, :age]], 1)[None]

        layers = zip(self._modules, self._prompts, self._responses, strict=True)
        return {module: (join(first[0], own[0]), join(first[1], own[1])) for module, first, own in layers}

    def move(self, sources: list[int], targets: list[int], tokens: int) -> None:
        """Fill the rows of finished sequences, so that those running stay contiguous."""
        source, target = (torch.tensor(rows, device=self.device) for rows in (sources, targets))
        for store in itertools.chain.from_iterable(self._responses):
            store[target, :, :tokens] = store[source, :, :tokens]

    def coarsened(self, extent: Extent) -> Extent:
        """Rounded up in large strides, since each new extent costs a new graph."""

        def up(size: int, least: int, most: int, factor: int = 2) -> int:
            return min(least, most) if size <= least else up(size, least * factor, most, factor)

        size = self.capacity
        rows, own = up(extent.rows, 64, size.sequences, 4), up(extent.own, 256, size.new_tokens)
        return Extent(rows, size.prompts, extent.width, size.prompt_tokens, own)

    def reader(
        self, extent: Extent, seats: Tensor, age: Tensor, length: Tensor, slot: Tensor, member: Tensor
    ) -> Attend:
        """Attention for one new token in each row. `age` counts a row's tokens that are cached, `length` its prompt's.

        The queries of a prompt's samples are seated side by side, so that its keys and values are read once.
        """
        rows, width, shared, own = extent.rows, extent.width, extent.shared, extent.own
        layers, device = itertools.count(), self.device

        @functools.cache
        def bias(rule: MaskRule) -> Tensor:  # [rows, 1, 1, shared + own]
            columns = torch.arange(shared + own, device=device)[None]
            keys = torch.where(columns < shared, columns, columns - shared + length[:, None])
            filled = torch.where(columns < shared, columns < length[:, None], columns - shared <= age[:, None])
            return bias_of(filled & rule.allows((length + age)[:, None], keys))[:, None, None]

        @functools.cache
        def indices(heads: int) -> tuple[Tensor, Tensor, Tensor]:
            """For each row and key head: its new token's place in a store, and its seat. For each seat: who has it."""
            head, each = torch.arange(heads, device=device), torch.arange(rows * heads, device=device)
            new = each * self.capacity.new_tokens + age[:, None].expand(rows, heads).flatten()
            seat = (slot[:, None] * heads + head) * width + member[:, None]
            return new, seat.flatten(), (seats.view(-1, 1, width) * heads + head[:, None]).flatten()

        @functools.cache
        def spans(heads: int) -> Tensor:
            row, size = torch.arange(rows), self.capacity
            assert rows <= size.sequences and own <= size.new_tokens and shared <= size.prompt_tokens
            columns = row, slot * heads * size.prompt_tokens, length, row * heads * size.new_tokens, age + 1
            return torch.stack(columns, 1)[slot.argsort(stable=True)]

        def attend(call: Call) -> Tensor:
            layer, heads = next(layers), call.key.shape[1]
            if call.plain and call.suits_cpu_kernel:
                stores = self._prompts[layer], self._responses[layer]
                return kernels.attention.decode(call.query, call.key, call.value, spans(heads), *stores, call.scale)
            new, seat, seated = indices(heads)
            # From here on, rows and key heads are one axis, and so are prompts and key heads.
            keys, values = (store.flatten(0, 1) for store in self._responses[layer])
            prompt_keys, prompt_values = (
                s.flatten(0, 1)[: extent.prompts * heads, :shared] for s in self._prompts[layer]
            )

            def by_row(tensor: Tensor, like: Tensor) -> Tensor:  # [1, heads, rows, dim] -> [rows * heads, dim]
                return tensor.transpose(1, 2).reshape(-1, tensor.shape[3]).to(values.dtype).to(like.dtype)

            def against_prompts(product: Callable[[Tensor, Tensor], Tensor], left: Tensor, right: Tensor) -> Tensor:
                result = product(left.index_select(0, seated).view(len(right), -1, left.shape[2]), right)
                return result.view(-1, left.shape[1], result.shape[2]).index_select(0, seat)

            keys.flatten(0, 1).index_copy_(0, new, by_row(call.key, keys))
            values.flatten(0, 1).index_copy_(0, new, by_row(call.value, values))
            query = by_row(call.query, keys).view(rows * heads, -1, keys.shape[2])
            scores = [against_prompts(_scores, query, prompt_keys), _scores(query, keys[: len(query), :own])]
            sinks = None if call.sinks is None else call.sinks.view(heads, -1, 1)
            weights = call.probabilities(torch.cat(scores, 2).unflatten(0, (rows, heads)), bias(call.rule), sinks)
            before, after = weights.flatten(0, 1).split([shared, own], 2)
            output = against_prompts(torch.bmm, before, prompt_values).baddbmm_(after, values[: len(query), :own])
            return output.view(1, rows, -1, values.shape[2])

        return torch.autocast(device.type, enabled=False)(attend) if torch.is_autocast_enabled(device.type) else attend
