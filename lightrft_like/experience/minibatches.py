"""Cutting a step's scored samples into minibatches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from lightrft_like.data.types import Group, Rollout


def select(groups: Sequence[Group], keep: Callable[[Rollout], bool]) -> list[Group]:
    chosen = (replace(group, rollouts=[r for r in group.rollouts if keep(r)]) for group in groups)
    return [group for group in chosen if group.rollouts]


def minibatches(groups: Sequence[Group], updates: int, epochs: int, seed: Sequence[int]) -> Iterator[list[Group]]:
    """Equal to within one sample. Groups are shuffled whole, so that a minibatch still shares its prompts."""
    random = np.random.default_rng(seed)
    for _ in range(epochs):
        order = random.permutation(len(groups)) if updates > 1 else range(len(groups))
        rollouts = [rollout for index in order for rollout in groups[index].rollouts]
        for update in range(updates):
            members = set(rollouts[len(rollouts) * update // updates : len(rollouts) * (update + 1) // updates])
            if members:
                yield select(groups, members.__contains__)
