"""Runs decode steps. On a GPU a step is a CUDA graph, and several run in a row without a host sync."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightrft_like.engines.native.cuda_graphs import GraphRecorder, Step
from lightrft_like.engines.native.kv_cache import KVCache
from lightrft_like.engines.native.prefill import run_row
from lightrft_like.engines.sampling import Sample, Sampler
from lightrft_like.kernels.types import DecodeBatch, DecodeShape
from lightrft_like.models.actor import Actor

_STEPS_PER_SYNC = 16  # with a graph; a sequence that ends earlier computes unused tokens until the next host sync
# The rows of `_StepTensors.table`.
_LAST_ID, _POSITION, _RESPONSE_LENGTH, _PROMPT_LENGTH, _PROMPT_SLOT, _INDEX_IN_GROUP = range(6)


class _StepTensors(NamedTuple):
    """All that a decode step reads and writes beside the KV cache. A CUDA graph holds these tensors' addresses."""

    table: Tensor  # [6, sequences], in one tensor so that it is one copy to the device
    sequences_by_group: Tensor  # [prompts * group size], as in `DecodeBatch`
    temperatures: Tensor  # [sequences, 1]
    uniforms: Tensor  # [steps, sequences, 1]: the random numbers that choose the tokens
    sampled: Tensor  # [steps, 2, sequences, 1]: ids and log-probs, both exact in fp64
    step_index: Tensor  # [1]: steps since the last host sync


class _Graph(NamedTuple):
    shape: DecodeShape
    tensors: _StepTensors
    replay: Step


class Decoder:
    def __init__(self, actor: Actor, sampler: Sampler, cache: KVCache, recorder: GraphRecorder) -> None:
        self.actor = actor
        self.sampler = sampler
        self.cache = cache
        self.recorder = recorder
        self._graph: _Graph | None = None
        self._max_group_size = 0

    def advance(self, samples: Sequence[Sample], prompts: Sequence[tuple[int, int]]) -> None:
        """Adds at least one token to each sample. A sample's index is its response's slot in the KV cache.

        `prompts` has, per sample, its prompt's slot and the position of its first token.
        """
        uses_graph = self.recorder.usable
        max_steps = _STEPS_PER_SYNC if uses_graph else 1
        steps = min(max_steps, *map(self.sampler.room, samples)) if uses_graph else 1
        columns = []
        for sample, (prompt_slot, first_position) in zip(samples, prompts, strict=True):
            cached = len(sample.ids) - 1  # the last token has not been through the model yet
            position = first_position + cached
            columns.append((sample.ids[-1], position, cached, sample.request.length, prompt_slot, sample.member))
        table = np.array(columns).T
        shape = self._shape(table, steps, uses_graph)
        tensors = self._tensors(samples, table, shape, steps, max_steps)
        if uses_graph:
            tensors = self._run_with_graph(tensors, shape, steps)
        else:
            self._step(tensors, shape)
        for ids, logprobs in tensors.sampled[:steps, :, : len(samples), 0].tolist():  # the host sync
            self.sampler.append(samples, ids, logprobs)

    def _shape(self, table: np.ndarray, steps: int, uses_graph: bool) -> DecodeShape:
        largest = table.max(1).tolist()
        shape = DecodeShape(
            sequences=table.shape[1],
            prompts=largest[_PROMPT_SLOT] + 1,
            group_size=largest[_INDEX_IN_GROUP] + 1,
            prompt_tokens=largest[_PROMPT_LENGTH],
            response_tokens=largest[_RESPONSE_LENGTH] + steps,
        )
        if not uses_graph:
            return shape
        # Each new shape costs a new graph, so sizes are rounded up, and the group size never shrinks.
        self._max_group_size = max(self._max_group_size, shape.group_size)
        return self.cache.rounded_up(replace(shape, group_size=self._max_group_size))

    def _run_with_graph(self, tensors: _StepTensors, shape: DecodeShape, steps: int) -> _StepTensors:
        """Returns the tensors that have the results, which are the graph's own if one was replayed."""
        step: Step = partial(self._step, tensors, shape)
        if self._graph and self._graph.shape == shape:
            for captured, new in zip(self._graph.tensors, tensors, strict=True):
                captured.copy_(new)
            tensors, step = self._graph.tensors, self._graph.replay
        elif steps > 2:  # recording takes two steps, so fewer would leave nothing to replay
            self._graph = None  # frees its memory for the next one
            step()  # the warm-up, in which kernels are chosen and weights are cast
            step = self.recorder.record(step)
            steps -= 2
            # If recording failed, `step` refers to this object, and that cycle would keep the KV cache alive.
            if self.recorder.usable:
                self._graph = _Graph(shape, tensors, step)
        for _ in range(steps):
            step()
        return tensors

    def _tensors(
        self, samples: Sequence[Sample], table: np.ndarray, shape: DecodeShape, steps: int, max_steps: int
    ) -> _StepTensors:
        """Padded to `shape` with zeros. The padding computes something harmless, which nothing reads."""
        padding = (0, shape.sequences - len(samples))
        sequences_by_group = np.zeros(shape.prompts * shape.group_size, np.int64)
        sequences_by_group[table[_PROMPT_SLOT] * shape.group_size + table[_INDEX_IN_GROUP]] = np.arange(len(samples))
        temperatures = np.array([sample.request.temperature for sample in samples], np.float32)
        uniforms = np.stack([sample.random.random(steps) for sample in samples], 1)
        arrays = (
            np.pad(table, ((0, 0), padding)),
            sequences_by_group,
            np.pad(temperatures, padding)[:, None],
            np.pad(uniforms, ((0, max_steps - steps), padding))[..., None],
            np.zeros((max_steps, 2, shape.sequences, 1)),
            np.zeros(1, np.int64),
        )
        return _StepTensors(*(torch.from_numpy(array).to(self.cache.device) for array in arrays))

    def _step(self, tensors: _StepTensors, shape: DecodeShape) -> None:
        """One token for every sequence. It updates `tensors` in place for the next step, and has no host sync."""
        # Inference mode makes small operations cheaper, but autocast would then cast every weight at every step.
        with torch.inference_mode(not torch.is_autocast_enabled(self.cache.device.type)), torch.no_grad():
            ids, positions, response_lengths, prompt_lengths, prompt_slots, indices_in_group = tensors.table
            batch = DecodeBatch(
                shape, response_lengths, prompt_lengths, prompt_slots, indices_in_group, tensors.sequences_by_group
            )
            states = run_row(self.actor.backbone, ids, positions, self.cache.decode_attention(batch))
            uniforms = tensors.uniforms.index_select(0, tensors.step_index)[0]
            tokens, logprobs = self.sampler.draw(self.actor.logits(states), tensors.temperatures, uniforms)
            tensors.sampled.index_copy_(0, tensors.step_index, torch.stack([tokens.double(), logprobs.double()])[None])
            ids.copy_(tokens[:, 0])
            tensors.table[_POSITION : _RESPONSE_LENGTH + 1].add_(1)
            tensors.step_index.add_(1)
