"""Cutting groups into micro-batches under a token budget, and laying out one micro-batch's tokens."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightrft_like.data.types import Group, Prompt, Rollout

MicroBatch = list[Group]


def response_input_ids(rollout: Rollout) -> list[int]:
    """The ids that follow the prompt in the model's input. The last token predicts nothing, so it is left out."""
    return rollout.tail[:-1]


def dummy_group(length: int = 2) -> Group:
    """A group with no trained token. It pads a row, or lets a rank without work take part in a pass's collectives."""
    return Group(Prompt([0] * length), [Rollout([], torch.zeros(0, dtype=torch.bool))])


def split_by_context(groups: Sequence[Group]) -> list[Group]:
    """A rollout with a `context` of its own cannot share its group's prompt, and becomes a group. The order stays."""
    pieces = []
    for group in groups:
        pairs = [(rollout.context or group.prompt, rollout) for rollout in group.rollouts]
        for prompt, run in itertools.groupby(pairs, key=lambda pair: pair[0]):
            pieces.append(replace(group, prompt=prompt, rollouts=[rollout for _, rollout in run]))
    return pieces


def rollouts_of(groups: Sequence[Group]) -> list[Rollout]:
    return [rollout for group in groups for rollout in group.rollouts]


def shared_row_length(batch: Sequence[Group]) -> int:
    """The tokens in a row that has each group's prompt once."""
    prompts = sum(len(group.prompt.ids) for group in batch)
    return prompts + sum(len(response_input_ids(rollout)) for rollout in rollouts_of(batch))


@dataclass(frozen=True)
class Packer:
    """Knows what a micro-batch costs on a model's path, and packs groups into micro-batches."""

    shared: bool  # whether a group's samples share one copy of the prompt
    # Some models compute differently from this row length on (longrope, Llama 4). Only a lone sample may reach it.
    switch_length: int | None = None
    towers_run: bool = True  # false if they are frozen, and their outputs cached
    encoder: bool = False  # prompts go to an encoder, a padded row each

    def prompt_cost(self, prompt: Prompt) -> int:
        return len(prompt.ids) + self._tower_cost(prompt)

    def _tower_cost(self, prompt: Prompt) -> int:
        return prompt.patches if self.towers_run else 0

    def cost(self, batch: Sequence[Group]) -> int:
        """The tokens that a forward pass computes, padding included."""
        if any(rollout.context not in (None, group.prompt) for group in batch for rollout in group.rollouts):
            batch = split_by_context(batch)
        if self.encoder:
            responses = [1 + len(response_input_ids(rollout)) for rollout in rollouts_of(batch)]  # 1: the start token
            return len(batch) * max(len(group.prompt.ids) for group in batch) + len(responses) * max(responses)
        towers = sum(self._tower_cost(group.prompt) for group in batch)
        if self.shared:
            return shared_row_length(batch) + towers
        rows = [len(group.prompt.ids) + len(response_input_ids(r)) for group in batch for r in group.rollouts]
        return max(rows) * len(rows) + towers

    def split(self, group: Group, budget: int) -> list[Group]:
        """Pieces of a group that fit the budget, each with the whole prompt. A sample is never cut."""
        pieces = self._split_greedily(group, budget, len(group.rollouts))
        if len(pieces) > 1:
            # Of two cuts into as many pieces, the more even one has the lower peak of memory.
            even = self._split_greedily(group, budget, math.ceil(len(group.rollouts) / len(pieces)))
            if len(even) <= len(pieces):
                pieces = even
        return split_by_context(pieces)

    def _split_greedily(self, group: Group, budget: int, max_rollouts: int) -> list[Group]:
        pieces: list[Group] = []
        for rollout in group.rollouts:
            if pieces:
                grown = replace(group, rollouts=[*pieces[-1].rollouts, rollout])
                if len(grown.rollouts) <= max_rollouts and self.cost([grown]) <= self.below_switch(budget):
                    pieces[-1] = grown
                    continue
            pieces.append(replace(group, rollouts=[rollout]))
        return pieces

    def pack(self, groups: Sequence[Group], budget: int, whole: bool = False) -> list[MicroBatch]:
        """First-fit decreasing. With `whole`, no group is split, whatever it costs."""
        budget = self.below_switch(budget)
        pieces = groups if whole else [piece for group in groups for piece in self.split(group, budget)]
        batches: list[MicroBatch] = []
        loads: list[int] = []
        for piece in sorted(pieces, key=lambda piece: -self.cost([piece])):
            size = self.cost([piece])
            for index, batch in enumerate(batches):
                # With padding, a micro-batch can cost more than the sum of its pieces.
                if loads[index] + size <= budget and (self.shared or self.cost([*batch, piece]) <= budget):
                    batch.append(piece)
                    loads[index] += size
                    break
            else:
                batches.append([piece])
                loads.append(size)
        return batches

    def below_switch(self, tokens: int) -> int:
        """`tokens`, or the longest row below `switch_length` if that is less."""
        return tokens if self.switch_length is None else min(tokens, self.switch_length - 1)


@dataclass(frozen=True)
class Layout:
    """Where a micro-batch's tokens go.

    `ids` has each group's prompt once, followed by its responses. The model's input is `ids[grid]`.
    """

    segments: list[list[int]]  # per group: the prompt's length, then those of its non-empty responses
    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]: each token's index in its own sequence
    grid: Tensor  # [rows, columns] of indices into `ids`: one shared row, or a right-padded row per sample
    predictors: Tensor  # [trained tokens]: where in the flattened grid each trained token is predicted
    targets: Tensor  # [trained tokens]
    samples: list[Tensor]  # per sample that trains anything: its tokens in the flattened grid

    @classmethod
    def of(cls, batch: MicroBatch, shared: bool) -> "Layout":
        ids: list[int] = []
        positions: list[int] = []
        segments = []
        sequences = []  # per sample: the indices in `ids` of its prompt and response
        trained = []  # per sample: the positions of its trained tokens
        targets = []
        for group in batch:
            prompt_length = len(group.prompt.ids)
            prompt = torch.arange(len(ids), len(ids) + prompt_length)
            ids += group.prompt.ids
            positions += range(prompt_length)
            segments.append([prompt_length])
            for rollout in group.rollouts:
                response = response_input_ids(rollout)
                if response:
                    segments[-1].append(len(response))
                sequences.append(torch.cat([prompt, torch.arange(len(ids), len(ids) + len(response))]))
                ids += response
                positions += range(prompt_length, prompt_length + len(response))
                sample_ids = torch.tensor(group.prompt.ids + rollout.tail)
                mask_start = len(sample_ids) - len(rollout.mask)  # a mask is aligned with the sample's end
                trained.append(rollout.mask.nonzero()[:, 0] + mask_start)
                targets.append(sample_ids[trained[-1]])
        if shared:
            grid = torch.arange(len(ids))[None]
        else:
            # Padding on the right needs no mask: in a causal model, nothing that is read comes after it.
            grid = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
            sequences = [row * grid.shape[1] + torch.arange(len(sequence)) for row, sequence in enumerate(sequences)]
        predictors = torch.cat([sequence[index - 1] for sequence, index in zip(sequences, trained, strict=True)])
        samples = [sequence for sequence, index in zip(sequences, trained, strict=True) if len(index)]
        return cls(segments, torch.tensor(ids), torch.tensor(positions), grid, predictors, torch.cat(targets), samples)

    def without_prompts(self, is_cached: Sequence[bool]) -> "Layout":
        """A shared row in which each group whose prompt `is_cached` has only that prompt's last token."""
        present = torch.ones_like(self.ids, dtype=torch.bool)
        start = 0
        for group, cached in zip(self.segments, is_cached, strict=True):
            if cached:
                present[start : start + group[0] - 1] = False
            start += sum(group)
        new_indices = present.cumsum(0) - 1
        return replace(self, grid=self.grid[:, present], predictors=new_indices[self.predictors])
