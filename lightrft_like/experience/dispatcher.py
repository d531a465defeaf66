"""Sharing a step's groups among the ranks.

Every rank holds every group's ids and per-token numbers, which are small, and derives the same plan from them. So
credit, minibatches and denominators cannot depend on the number of ranks. Only media stays where it was loaded.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lightrft_like.data.dataset import Dataset
from lightrft_like.data.types import Group, Prompt, Rollout
from lightrft_like.models.batching import MicroBatch, Packer, filler, rollouts_of, separated
from lightrft_like.strategies import Runner, Strategy

_MOVE_COST = 0.25  # of a piece's own cost: how much balance must gain before its media is decoded a second time


class Dispatcher:
    def __init__(self, strategy: Strategy, dataset: Dataset) -> None:
        self.strategy, self.world, self.dataset = strategy, strategy.world, dataset
        self._team = strategy.config.sequence_parallel  # ranks that work on the same micro-batch
        self._prompts: WeakKeyDictionary[Prompt, Prompt] = WeakKeyDictionary()  # light ones -> those with their media

    def share(self, own: Sequence[Group]) -> list[Group]:
        """All ranks' groups, in the order of their slots."""
        light = []
        for group in own:
            rollouts = [replace(r, context=r.context and r.context.light()) for r in group.rollouts]
            holder = self.world.rank if any(prompt.media for prompt in _prompts_of(group)) else None
            light.append(replace(group, prompt=group.prompt.light(), rollouts=rollouts, example=None, holder=holder))
        everyone = sorted(self.world.concatenate(light), key=lambda group: group.slot)
        by_slot = {group.slot: group for group in own}
        for group in (group for group in everyone if group.slot in by_slot):
            self._prompts.update(zip(_prompts_of(group), _prompts_of(by_slot[group.slot]), strict=True))
        return everyone

    def batches(self, model: Runner, groups: Sequence[Group]) -> Iterator[MicroBatch]:
        """This rank's micro-batches."""
        return self._own(self._plan(model.module.backbone.packer, groups))

    def pair_values(
        self, model: Runner, groups: Sequence[Group], run: Callable[[MicroBatch], Tensor], per_token: bool
    ) -> Iterator[tuple[list[Group], Tensor]]:
        """This rank's batches of whole pairs, each with `run`'s numbers for them, [pairs, 2, ...].

        Numbers `per_token` are summed over each side. A filler batch has no pairs.
        """
        packer = model.module.backbone.packer
        for pairs in self._own(self._plan(packer, groups, whole=True), loaded=False):
            # If the row's length changes the model, only one sample may exceed the limit, so each side has its pass.
            passes = [
                [replace(pair, rollouts=pair.rollouts[side::2] or pair.rollouts) for pair in pairs] for side in (0, 1)
            ]
            passes = passes if packer.switch_length else [pairs]
            values = torch.cat([run(self._loaded(separated(batch))) for batch in passes])
            rollouts = [rollout for batch in passes for rollout in rollouts_of(batch)]
            if len(pairs[0].rollouts) < 2:
                yield [], values[:0].unflatten(0, (0, 2))
                continue
            if per_token:
                values = torch.stack([part.sum(0) for part in values.split([r.trained for r in rollouts])])
            yield pairs, values[[rollouts.index(r) for r in rollouts_of(pairs)]].unflatten(0, (-1, 2))

    def sum(self, values: dict[str, float]) -> dict[str, float]:
        """Over all micro-batches, each counted once although several ranks may have shared it."""
        return self.world.sum({} if self.world.rank % self._team else values)

    @torch.no_grad()
    def annotate(
        self, names: Sequence[str], model: Runner, groups: Sequence[Group], run: Callable[[MicroBatch], Tensor]
    ) -> None:
        """Store `run`'s numbers, [trained tokens, names], in every rollout on every rank."""
        plan = self._plan(model.module.backbone.packer, groups)
        with model.active():
            outputs = [run(batch).cpu() for batch in self._own(plan)]
        for batches, results in zip(plan, self.world.gather(outputs)[:: self._team], strict=True):
            for batch, result in zip(batches, results, strict=False):
                rollouts = rollouts_of(batch)
                for rollout, part in zip(rollouts, result.split([r.trained for r in rollouts]), strict=True):
                    rollout.arrays.update(zip(names, part.T, strict=True))

    def pool(self, name: str, groups: Sequence[Group], own: Mapping[Rollout, Tensor]) -> None:
        """Store what each rank has found for some of the rollouts in those rollouts on every rank."""
        rollouts = rollouts_of(groups)
        found = [(i, own[r].float().cpu().numpy()) for i, r in enumerate(rollouts) if r in own]
        for index, values in self.world.concatenate(found):
            rollouts[index].arrays[name] = torch.from_numpy(values)

    def _plan(self, packer: Packer, groups: Sequence[Group], whole: bool = False) -> list[list[MicroBatch]]:
        """Per team. The largest piece goes first, to the team with the fewest tokens."""
        loads = [0] * (self.world.size // self._team)
        longest = max((packer.prompt_cost(prompt) for group in groups for prompt in _prompts_of(group)), default=0)
        budget = self.strategy.token_budget(longest)
        fair = -(-sum(packer.cost([group]) for group in groups) // len(loads))
        pieces = groups if whole else [piece for group in groups for piece in packer.split(group, min(budget, fair))]
        hands: list[dict[Prompt, Group]] = [{} for _ in loads]
        for cost, piece in sorted(((packer.cost([piece]), piece) for piece in pieces), key=lambda item: -item[0]):
            team = loads.index(min(loads))
            home = team if piece.holder is None else piece.holder // self._team % len(loads)  # ranks may have changed
            team = home if loads[home] <= loads[team] + _MOVE_COST * cost else team
            loads[team] += cost
            # Pieces of one group that meet again share their prompt again.
            hands[team].setdefault(piece.prompt, replace(piece, rollouts=[])).rollouts += piece.rollouts
        return [packer.pack(list(hand.values()), budget, whole) for hand in hands]

    def _own(self, plan: list[list[MicroBatch]], loaded: bool = True) -> Iterator[MicroBatch]:
        own = plan[self.world.rank // self._team]
        for index in range(max(map(len, plan))):
            self.world.poll()
            if index < len(own):
                yield self._loaded(own[index]) if loaded else own[index]
            elif self.strategy.lockstep:
                yield [filler()]

    def _loaded(self, batch: MicroBatch) -> MicroBatch:
        for group in batch:
            if group.holder is not None and group.prompt not in self._prompts:
                self._prompts[group.prompt] = self.dataset.restored(group.row, group.prompt)
        return [
            group if group.holder is None else replace(group, prompt=self._prompts[group.prompt]) for group in batch
        ]


def _prompts_of(group: Group) -> list[Prompt]:
    return [group.prompt, *(rollout.context for rollout in group.rollouts if rollout.context)]
