"""Sharing a step's groups among the ranks.

Every rank holds every group's ids and per-token numbers, which are small, and derives the same plan from them. So
credit, minibatches and denominators cannot depend on the number of ranks. Only media stays where it was loaded.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lightrft_like.data.dataset import Dataset
from lightrft_like.data.types import Group, Prompt, Rollout
from lightrft_like.models.batching import MicroBatch, Packer, rollouts_of
from lightrft_like.strategies import Runner, Strategy

_MOVE_COST = 0.25  # of a piece's own cost: how much balance must gain before its media is decoded a second time


class Dealer:
    def __init__(self, strategy: Strategy, dataset: Dataset) -> None:
        self.strategy, self.world, self.dataset = strategy, strategy.world, dataset
        self._prompts: dict[int, Prompt] = {}  # by slot: those whose media this rank has

    def share(self, own: Sequence[Group]) -> list[Group]:
        """All ranks' groups, in the order of their slots."""
        self._prompts = {group.slot: group.prompt for group in own}
        light = [
            replace(
                group,
                prompt=Prompt(group.prompt.ids, patches=group.prompt.patches),
                example=None,
                holder=self.world.rank if group.prompt.media else None,
            )
            for group in own
        ]
        return sorted(self.world.concatenate(light), key=lambda group: group.slot)

    def batches(self, model: Runner, groups: Sequence[Group]) -> Iterator[MicroBatch]:
        """This rank's micro-batches."""
        return self._own(self._plan(model.module.backbone.packer, groups))

    @torch.no_grad()
    def annotate(self, name: str, model: Runner, groups: Sequence[Group], run: Callable[[MicroBatch], Tensor]) -> None:
        """Store `run`'s number for each trained token under `name`, in every rollout on every rank."""
        plan = self._plan(model.module.backbone.packer, groups)
        outputs = [run(batch).cpu() for batch in self._own(plan)]
        for batches, results in zip(plan, self.world.gather(outputs), strict=True):
            for batch, result in zip(batches, results, strict=False):
                rollouts = rollouts_of(batch)
                for rollout, part in zip(rollouts, result.split([r.trained for r in rollouts]), strict=True):
                    rollout.arrays[name] = part

    def _plan(self, packer: Packer, groups: Sequence[Group]) -> list[list[MicroBatch]]:
        """Per rank. The largest piece goes first, to the rank with the fewest tokens."""
        budget = self.strategy.token_budget(max((packer.prompt_cost(group.prompt) for group in groups), default=0))
        fair = -(-sum(packer.cost([group]) for group in groups) // self.world.size)
        pieces = [piece for group in groups for piece in packer.split(group, min(budget, fair))]
        loads = [0] * self.world.size
        hands: list[list[Group]] = [[] for _ in loads]
        for cost, piece in sorted(((packer.cost([piece]), piece) for piece in pieces), key=lambda item: -item[0]):
            rank = loads.index(min(loads))
            if piece.holder is not None and loads[piece.holder] <= loads[rank] + _MOVE_COST * cost:
                rank = piece.holder
            loads[rank] += cost
            hands[rank].append(piece)
        return [packer.pack(hand, budget) for hand in hands]

    def _own(self, plan: list[list[MicroBatch]]) -> Iterator[MicroBatch]:
        own = plan[self.world.rank]
        for batch in own:
            yield [group if group.holder is None else replace(group, prompt=self._with_media(group)) for group in batch]
        if self.strategy.lockstep:
            for _ in range(max(map(len, plan)) - len(own)):
                yield [Group(Prompt([0, 0]), [Rollout([], torch.zeros(0, dtype=torch.bool))])]  # trains no token

    def _with_media(self, group: Group) -> Prompt:
        if group.slot not in self._prompts:
            self._prompts[group.slot] = self.dataset.group(group.row).prompt
        return self._prompts[group.slot]
