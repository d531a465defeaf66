"""Cutting groups into micro-batches under a token budget, and laying out one micro-batch's tokens."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightrft_like.data.types import Group, Prompt, Rollout

MicroBatch = list[Group]


def fed(rollout: Rollout) -> list[int]:
    """A response's last token predicts nothing, so it never enters the model."""
    return rollout.tail[:-1]


def filler(length: int = 2) -> Group:
    """A group that runs a prompt and trains no token."""
    return Group(Prompt([0] * length), [Rollout([], torch.zeros(0, dtype=torch.bool))])


def separated(groups: Sequence[Group]) -> list[Group]:
    """Each rollout that has a context of its own as a group of its own, in the same order."""
    pieces = []
    for group in groups:
        for prompt, rollouts in itertools.groupby(group.rollouts, lambda r, own=group.prompt: r.context or own):  # type: ignore[misc]
            pieces.append(replace(group, prompt=prompt, rollouts=list(rollouts)))
    return pieces


def rollouts_of(groups: Sequence[Group]) -> list[Rollout]:
    return [rollout for group in groups for rollout in group.rollouts]


@dataclass(frozen=True)
class Packer:
    shared: bool
    # Some models change with the length of their row (longrope, Llama 4). Only a single sample may reach it.
    switch_length: int | None = None
    towers_run: bool = True  # false if they are frozen, and their outputs kept
    encoder: bool = False  # prompts go to an encoder, a padded row each

    def prompt_cost(self, prompt: Prompt) -> int:
        return len(prompt.ids) + self.towers_run * prompt.patches

    def cost(self, batch: Sequence[Group]) -> int:
        """The tokens that a forward pass computes, padding included."""
        if any(r.context not in (None, group.prompt) for group in batch for r in group.rollouts):
            batch = separated(batch)
        if self.encoder:
            responses = [len(fed(rollout)) + 1 for rollout in rollouts_of(batch)]
            return len(batch) * max(len(group.prompt.ids) for group in batch) + len(responses) * max(responses)
        if self.shared:
            return sum(self.prompt_cost(group.prompt) + sum(len(fed(r)) for r in group.rollouts) for group in batch)
        lengths = [len(group.prompt.ids) + len(fed(r)) for group in batch for r in group.rollouts]
        return max(lengths) * len(lengths) + self.towers_run * sum(group.prompt.patches for group in batch)

    def split(self, group: Group, budget: int) -> list[Group]:
        """Pieces that fit the budget, each with the whole prompt. One sample is never cut.

        Of two cuts into as many pieces, the more even one has the lower peak of memory.
        """
        pieces = self._filled(group, budget, len(group.rollouts))
        if len(pieces) > 1:
            even = self._filled(group, budget, -(-len(group.rollouts) // len(pieces)))
            pieces = even if len(even) <= len(pieces) else pieces
        return separated(pieces)

    def _filled(self, group: Group, budget: int, most: int) -> list[Group]:
        pieces: list[Group] = []
        for rollout in group.rollouts:
            piece = replace(group, rollouts=[rollout])
            grown = replace(group, rollouts=[*pieces[-1].rollouts, rollout]) if pieces else piece
            if pieces and len(grown.rollouts) <= most and self.cost([grown]) <= self.capped(budget):
                pieces[-1] = grown
            else:
                pieces.append(piece)
        return pieces

    def pack(self, groups: Sequence[Group], budget: int, whole: bool = False) -> list[MicroBatch]:
        """First-fit, largest first. With `whole`, no group is split, whatever it costs."""
        budget = self.capped(budget)
        pieces = groups if whole else [piece for group in groups for piece in self.split(group, budget)]
        batches: list[MicroBatch] = []
        loads: list[int] = []
        for piece in sorted(pieces, key=lambda piece: -self.cost([piece])):
            size = self.cost([piece])
            for index, batch in enumerate(batches):
                if loads[index] + size <= budget and (self.shared or self.cost([*batch, piece]) <= budget):
                    batch.append(piece)
                    loads[index] += size
                    break
            else:
                batches.append([piece])
                loads.append(size)
        return batches

    def capped(self, tokens: int) -> int:
        return tokens if self.switch_length is None else min(tokens, self.switch_length - 1)


@dataclass(frozen=True)
class Layout:
    """Where a micro-batch's tokens go. The pool is each group's prompt, once, followed by its responses."""

    segments: list[list[int]]  # per group: the prompt's length, then those of its non-empty responses
    ids: Tensor  # [pool]
    positions: Tensor  # [pool]: each token's index in its own sequence
    grid: Tensor  # [rows, columns] of pool indices: one shared row, or a right-padded row per sample
    predictors: Tensor  # [trained]: where in the flattened grid each trained token is predicted
    targets: Tensor  # [trained]
    samples: list[Tensor]  # per sample that trains anything: its tokens in the flattened grid

    @classmethod
    def of(cls, batch: MicroBatch, shared: bool) -> "Layout":
        ids: list[int] = []
        positions: list[int] = []
        segments, sequences, trained, targets = [], [], [], []
        for group in batch:
            length = len(group.prompt.ids)
            prompt = torch.arange(len(ids), len(ids) + length)
            ids += group.prompt.ids
            positions += range(length)
            segments.append([length, *(len(fed(r)) for r in group.rollouts if fed(r))])
            for rollout in group.rollouts:
                response = fed(rollout)
                sequences.append(torch.cat([prompt, torch.arange(len(ids), len(ids) + len(response))]))
                ids += response
                positions += range(length, length + len(response))
                whole = torch.tensor(group.prompt.ids + rollout.tail)
                trained.append(rollout.mask.nonzero()[:, 0] + len(whole) - len(rollout.mask))
                targets.append(whole[trained[-1]])
        if shared:
            grid = torch.arange(len(ids))[None]
        else:
            # Padding on the right needs no mask: in a causal model, nothing that is read comes after it.
            grid = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
            sequences = [row * grid.shape[1] + torch.arange(len(sequence)) for row, sequence in enumerate(sequences)]
        predictors = torch.cat([sequence[index - 1] for sequence, index in zip(sequences, trained, strict=True)])
        samples = [sequence for sequence, index in zip(sequences, trained, strict=True) if len(index)]
        return cls(segments, torch.tensor(ids), torch.tensor(positions), grid, predictors, torch.cat(targets), samples)

    def without_prompts(self, chosen: Sequence[bool]) -> "Layout":
        """A shared row in which the `chosen` groups have only the last token of their prompts."""
        present = torch.ones_like(self.ids, dtype=torch.bool)
        for own, group, drop in zip(present.split(list(map(sum, self.segments))), self.segments, chosen, strict=True):
            own[: group[0] - 1] = not drop
        return replace(self, grid=self.grid[:, present], predictors=(present.cumsum(0) - 1)[self.predictors])
