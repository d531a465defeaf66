"""Several tokens for each running sequence, with no word to the host in between."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightrft_like.engines.native.cuda_graphs import Recorder, Step
from lightrft_like.engines.native.kv_cache import Cache, Extent
from lightrft_like.engines.sampling import Sample, Sampler
from lightrft_like.models.actor import Actor

_BURST = 16  # tokens between two looks at a graph's results; a sequence that has ended idles until then


class _State(NamedTuple):
    """All that a step reads and writes beside the cache. A graph holds the addresses of these tensors."""

    table: Tensor  # [6, rows]: last id, position, age, the prompt's length, its slot, the place among its samples
    seats: Tensor  # [prompts * width]: the row that sits at each place
    temperatures: Tensor  # [rows, 1]
    uniforms: Tensor  # [burst, rows, 1]
    drawn: Tensor  # [burst, 2, rows, 1]: ids and log-probs, both exact in fp64
    tick: Tensor  # [1]: the step within the burst


class Decoder:
    def __init__(self, actor: Actor, sampler: Sampler, cache: Cache, recorder: Recorder) -> None:
        self.actor, self.sampler, self.cache, self.recorder = actor, sampler, cache, recorder
        self._recorded: tuple[Extent, _State, Step] | None = None
        self._width = 0

    def advance(self, samples: Sequence[Sample], places: Sequence[tuple[int, int]]) -> None:
        """A sample's index is its row in the cache. `places` has its prompt's slot, and its first token's position."""
        graphed = self.recorder.usable
        steps = min(_BURST, *map(self.sampler.room, samples)) if graphed else 1
        table = np.array(
            [
                (s.ids[-1], start + len(s.ids) - 1, len(s.ids) - 1, s.request.length, slot, s.member)
                for s, (slot, start) in zip(samples, places, strict=True)
            ]
        )
        age, length, slot, member = table[:, 2:].max(0).tolist()
        extent = Extent(len(samples), slot + 1, member + 1, length, age + steps)
        if graphed:
            self._width = max(self._width, extent.width)
            extent = self.cache.coarsened(replace(extent, width=self._width))
        state = self._state(samples, table, extent, steps, _BURST if graphed else 1)
        step: Step = partial(self._step, state, extent)
        remaining = steps
        if graphed and self._recorded and self._recorded[0] == extent:
            for held, new in zip(self._recorded[1], state, strict=True):
                held.copy_(new)
            _, state, step = self._recorded
        elif graphed and steps > 2:
            self._recorded = None  # its memory is free for the next
            step()  # kernels are chosen and weights are cast at the first call
            step, remaining = self.recorder.record(step), steps - 2
            # An unrecorded step refers to this object, and that cycle would keep the cache from being freed.
            self._recorded = (extent, state, step) if self.recorder.usable else None
        for _ in range(remaining):
            step()
        for ids, logprobs in state.drawn[:steps, :, : len(samples), 0].tolist():
            self.sampler.append(samples, ids, logprobs)

    def _state(self, samples: Sequence[Sample], table: np.ndarray, extent: Extent, steps: int, burst: int) -> _State:
        """Spare rows and places compute something harmless, which nothing reads."""
        count, spare = len(samples), (0, extent.rows - len(samples))
        seats = np.zeros(extent.prompts * extent.width, np.int64)
        seats[table[:, 4] * extent.width + table[:, 5]] = np.arange(count)
        temperatures = np.pad(np.array([s.request.temperature for s in samples], np.float32), spare)
        uniforms = np.pad(np.stack([s.random.random(steps) for s in samples], 1), ((0, burst - steps), spare))
        arrays = np.pad(table.T, ((0, 0), spare)), seats, temperatures[:, None], uniforms[..., None]
        blank = np.zeros((burst, 2, extent.rows, 1)), np.zeros(1, np.int64)
        return _State(*(torch.from_numpy(array).to(self.cache.device) for array in (*arrays, *blank)))

    def _step(self, state: _State, extent: Extent) -> None:
        # Inference mode makes small operations cheaper, but autocast would then cast every weight at every step.
        with torch.inference_mode(not torch.is_autocast_enabled(self.cache.device.type)), torch.no_grad():
            ids, positions, *rest = state.table
            states = self.actor.backbone.decode(ids, positions, self.cache.reader(extent, state.seats, *rest))
            uniforms = state.uniforms.index_select(0, state.tick)[0]
            tokens, logprobs = self.sampler.draw(self.actor.logits(states), state.temperatures, uniforms)
            state.drawn.index_copy_(0, state.tick, torch.stack([tokens.double(), logprobs.double()])[None])
            ids.copy_(tokens[:, 0])
            state.table[1:3].add_(1)
            state.tick.add_(1)
