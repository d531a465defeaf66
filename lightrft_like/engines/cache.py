"""Keys and values for decoding: each prompt's once, each response's beside it."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightrft_like.models.attention import Attend, Call, MaskRule


@dataclass(frozen=True)
class Capacity:
    prompts: int
    prompt_tokens: int
    sequences: int
    new_tokens: int


class Cache:
    """Layers are numbered in the order in which they attend, which needs nothing of the architecture."""

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self.capacity, self.device = capacity, device
        self._prompts: list[list[Tensor]] = []  # per layer, keys and values: [prompts, key heads, tokens, dim]
        self._responses: list[list[Tensor]] = []  # [sequences, key heads, new tokens, dim]

    def writer(self, groups: Sequence[tuple[int, Sequence[tuple[int, int]]]]) -> Callable[[Call], None]:
        """Stores one prefill row. A group is a prompt's length, and the slots that it goes to, each with the number
        of tokens that follow it there."""
        lengths = [length for prompt, slots in groups for length in (prompt, *(begun for _, begun in slots))]
        layers = itertools.count()

        def write(call: Call) -> None:
            layer, pair = next(layers), (call.key.to(call.value.dtype), call.value)
            if layer == len(self._prompts):
                size, dtypes = self.capacity, (torch.float32, call.value.dtype)  # scores are computed in fp32
                for stores, rows, tokens in (
                    (self._prompts, size.prompts, size.prompt_tokens),
                    (self._responses, size.sequences, size.new_tokens),
                ):
                    shapes = [(rows, tensor.shape[1], tokens, tensor.shape[3]) for tensor in pair]
                    stores.append([call.value.new_zeros(s, dtype=d) for s, d in zip(shapes, dtypes, strict=True)])
            for store, tensor in zip(self._prompts[layer], pair, strict=True):
                pieces = iter(tensor[0].split(lengths, 1))
                for length, slots in groups:
                    prompt = next(pieces)
                    for slot, begun in slots:
                        store[slot, :, :length] = prompt
                        store[slot, :, length : length + begun] = next(pieces)

        return write

    def move(self, sources: list[int], targets: list[int], tokens: int) -> None:
        """Fill the rows of finished sequences, so that those running stay contiguous."""
        source, target = (torch.tensor(rows, device=self.device) for rows in (sources, targets))
        for store in itertools.chain.from_iterable(self._responses):
            store[target, :, :tokens] = store[source, :, :tokens]

    def reader(self, slots: list[int], members: list[int], prompt_lengths: list[int], ages: list[int]) -> Attend:
        """Attention for one new token of each running sequence; `ages` counts their tokens already cached."""
        slot, member, length, age = torch.tensor([slots, members, prompt_lengths, ages], device=self.device)
        count, groups, width = len(slots), max(slots) + 1, max(members) + 1
        shared, own = max(prompt_lengths), max(ages) + 1
        row = torch.arange(count, device=self.device)
        layers = itertools.count()
        masks: dict[MaskRule, Tensor] = {}

        def allowed(rule: MaskRule) -> Tensor:  # [sequences, 1, 1, shared + own]
            if rule not in masks:
                columns = torch.arange(shared + own, device=self.device)[None]
                keys = torch.where(columns < shared, columns, columns - shared + length[:, None])
                filled = torch.where(columns < shared, columns < length[:, None], columns - shared <= age[:, None])
                masks[rule] = (filled & rule.allows((length + age)[:, None], keys))[:, None, None]
            return masks[rule]

        def against_prompts(rows: Tensor, matrices: Tensor) -> Tensor:
            """[sequences, key heads, repeats, a] x [prompts, key heads, a, b], reading each prompt once."""
            grid = rows.new_zeros(groups, rows.shape[1], width, *rows.shape[2:])
            grid[slot, :, member] = rows
            return (grid.flatten(2, 3) @ matrices).unflatten(2, (width, -1))[slot, :, member]

        def attend(call: Call) -> Tensor:
            layer = next(layers)
            (prompt_keys, prompt_values), (keys, values) = self._prompts[layer], self._responses[layer]
            keys[row, :, age] = call.key[0].transpose(0, 1).to(values.dtype).float()
            values[row, :, age] = call.value[0].transpose(0, 1)
            query = call.query[0].transpose(0, 1).unflatten(1, (keys.shape[1], -1)).to(values.dtype).float()
            with torch.autocast(self.device.type, enabled=False):  # bf16 is too coarse for large scores
                scores = [against_prompts(query, prompt_keys[:groups, :, :shared].mT), query @ keys[:count, :, :own].mT]
            sinks = None if call.sinks is None else call.sinks.view(keys.shape[1], -1, 1)
            weights = call.probabilities(torch.cat(scores, -1), allowed(call.rule), sinks)
            output = weights[..., shared:] @ values[:count, :, :own]
            output += against_prompts(weights[..., :shared], prompt_values[:groups, :, :shared])
            return output.flatten(1, 2)[None]

        return attend
