"""Sharing a step's groups among the ranks.

Every rank holds every group's ids and per-token numbers, which are small, and derives the same plan from them. So
credit, minibatches and denominators cannot depend on the number of ranks. Only media stays where it was loaded.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lightrft_like.data.dataset import Dataset
from lightrft_like.data.types import Group, Prompt
from lightrft_like.models.batching import MicroBatch, Packer, filler, rollouts_of
from lightrft_like.strategies import Runner, Strategy

_MOVE_COST = 0.25  # of a piece's own cost: how much balance must gain before its media is decoded a second time


class Dealer:
    def __init__(self, strategy: Strategy, dataset: Dataset) -> None:
        self.strategy, self.world, self.dataset = strategy, strategy.world, dataset
        self._team = strategy.config.sequence_parallel  # ranks that work on the same micro-batch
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

    def sum(self, values: dict[str, float]) -> dict[str, float]:
        """Over all micro-batches, each counted once although several ranks may have shared it."""
        return self.world.sum({} if self.world.rank % self._team else values)

    @torch.no_grad()
    def annotate(self, name: str, model: Runner, groups: Sequence[Group], run: Callable[[MicroBatch], Tensor]) -> None:
        """Store `run`'s number for each trained token under `name`, in every rollout on every rank."""
        plan = self._plan(model.module.backbone.packer, groups)
        with model.active():
            outputs = [run(batch).cpu() for batch in self._own(plan)]
        for batches, results in zip(plan, self.world.gather(outputs)[:: self._team], strict=True):
            for batch, result in zip(batches, results, strict=False):
                rollouts = rollouts_of(batch)
                for rollout, part in zip(rollouts, result.split([r.trained for r in rollouts]), strict=True):
                    rollout.arrays[name] = part

    def _plan(self, packer: Packer, groups: Sequence[Group]) -> list[list[MicroBatch]]:
        """Per team. The largest piece goes first, to the team with the fewest tokens."""
        loads = [0] * (self.world.size // self._team)
        budget = self.strategy.token_budget(max((packer.prompt_cost(group.prompt) for group in groups), default=0))
        fair = -(-sum(packer.cost([group]) for group in groups) // len(loads))
        pieces = [piece for group in groups for piece in packer.split(group, min(budget, fair))]
        hands: list[dict[int, Group]] = [{} for _ in loads]
        for cost, piece in sorted(((packer.cost([piece]), piece) for piece in pieces), key=lambda item: -item[0]):
            team = loads.index(min(loads))
            if piece.holder is not None and loads[piece.holder // self._team] <= loads[team] + _MOVE_COST * cost:
                team = piece.holder // self._team
            loads[team] += cost
            # Pieces of one group that meet again share their prompt again.
            hands[team].setdefault(piece.slot, replace(piece, rollouts=[])).rollouts += piece.rollouts
        return [packer.pack(list(hand.values()), budget) for hand in hands]

    def _own(self, plan: list[list[MicroBatch]]) -> Iterator[MicroBatch]:
        own = plan[self.world.rank // self._team]
        for index in range(max(map(len, plan))):
            self.world.poll()
            if index < len(own):
                yield [g if g.holder is None else replace(g, prompt=self._with_media(g)) for g in own[index]]
            elif self.strategy.lockstep:
                yield [filler()]

    def _with_media(self, group: Group) -> Prompt:
        if group.slot not in self._prompts:
            self._prompts[group.slot] = self.dataset.group(group.row).prompt
        return self._prompts[group.slot]
