"""Dividing a step's groups into micro-batches, and those among the ranks.

Every rank holds every group's ids and per-token numbers, which are small, and derives the same plan from them. So
advantages, minibatches and denominators cannot depend on the number of ranks. Only media stays where it was loaded.

A "replica" is the set of ranks that run one micro-batch together. It is one rank, except under sequence parallelism.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lightrft_like.data.dataset import Dataset
from lightrft_like.data.types import Group, Prompt, Rollout
from lightrft_like.models.batching import MicroBatch, Packer, dummy_group, rollouts_of, split_by_context
from lightrft_like.strategies import Runner, Strategy

Plan = list[list[MicroBatch]]  # each replica's micro-batches
# Moving a group to another rank means decoding its media again. That is taken to cost this share of running it.
_MOVE_COST = 0.25


class Dispatcher:
    def __init__(self, strategy: Strategy, dataset: Dataset) -> None:
        self.strategy = strategy
        self.world = strategy.world
        self.dataset = dataset
        self.replica_size = strategy.config.sequence_parallel
        # From a prompt that was shared without its media, to the same prompt with it.
        self._with_media: WeakKeyDictionary[Prompt, Prompt] = WeakKeyDictionary()

    def share(self, local_groups: Sequence[Group]) -> list[Group]:
        """All-gather the groups, without their media. They come in the order of their slots."""
        outgoing = []
        for group in local_groups:
            has_media = any(prompt.media for prompt in _prompts_of(group))
            outgoing.append(replace(group.without_media(), media_rank=self.world.rank if has_media else None))
        groups = sorted(self.world.concatenate(outgoing), key=lambda group: group.slot)

        local_by_slot = {group.slot: group for group in local_groups}
        for group in groups:
            if group.slot in local_by_slot:
                self._with_media.update(zip(_prompts_of(group), _prompts_of(local_by_slot[group.slot]), strict=True))
        return groups

    def batches(self, model: Runner, groups: Sequence[Group]) -> Iterator[MicroBatch]:
        """This rank's micro-batches, with their media."""
        plan = self._plan(model.module.backbone.packer, groups)
        return map(self._load_media, self._local_batches(plan))

    @torch.no_grad()
    def forward(
        self, model: Runner, groups: Sequence[Group], run: Callable[[MicroBatch], Tensor]
    ) -> dict[Rollout, Tensor]:
        """A pass without a gradient. `run` gives [trained tokens, ...], and every rank gets every rollout's part."""
        plan = self._plan(model.module.backbone.packer, groups)
        with model.active():
            local_outputs = [run(self._load_media(batch)).cpu() for batch in self._local_batches(plan)]
        replica_outputs = self.world.gather(local_outputs)[:: self.replica_size]
        results: dict[Rollout, Tensor] = {}
        for batches, outputs in zip(plan, replica_outputs, strict=True):
            for batch, output in zip(batches, outputs, strict=False):  # the outputs of dummy batches are left over
                rollouts = rollouts_of(batch)
                results.update(
                    zip(rollouts, output.split([rollout.num_trained_tokens for rollout in rollouts]), strict=True)
                )
        return results

    def pair_values(
        self, model: Runner, groups: Sequence[Group], run: Callable[[MicroBatch], Tensor], per_token: bool
    ) -> Iterator[tuple[list[Group], Tensor]]:
        """This rank's micro-batches of whole preference pairs, each with `run`'s numbers for them, [pairs, 2, ...].

        Numbers `per_token` are summed over each side. A dummy batch has no pairs.
        """
        packer = model.module.backbone.packer
        for pairs in self._local_batches(self._plan(packer, groups, whole=True)):
            # Some models change once a row passes a certain length. Two samples in one row could pass it where
            # neither does alone, so then each side gets a forward pass of its own.
            passes = [_one_side(pairs, 0), _one_side(pairs, 1)] if packer.switch_length else [pairs]
            values = torch.cat([run(self._load_media(split_by_context(batch))) for batch in passes])
            is_dummy = len(pairs[0].rollouts) < 2
            if is_dummy:
                yield [], values[:0].unflatten(0, (0, 2))  # empty, but in the graph for the backward pass
                continue
            as_run = [rollout for batch in passes for rollout in rollouts_of(batch)]
            if per_token:
                values = torch.stack(
                    [side.sum(0) for side in values.split([rollout.num_trained_tokens for rollout in as_run])]
                )
            pair_order = [as_run.index(rollout) for rollout in rollouts_of(pairs)]
            yield pairs, values[pair_order].unflatten(0, (-1, 2))

    def sum(self, values: dict[str, float]) -> dict[str, float]:
        """All-reduce over the replicas. The ranks of one replica have the same values, so only its first counts."""
        is_first = self.world.rank % self.replica_size == 0
        return self.world.sum(values if is_first else {})

    def gather(self, groups: Sequence[Group], local: Mapping[Rollout, Tensor]) -> dict[Rollout, Tensor]:
        """All-gather tensors that each rank has for some of the groups' rollouts."""
        rollouts = rollouts_of(groups)
        outgoing = [
            (index, local[rollout].float().cpu().numpy()) for index, rollout in enumerate(rollouts) if rollout in local
        ]
        return {rollouts[index]: torch.from_numpy(values) for index, values in self.world.concatenate(outgoing)}

    def _plan(self, packer: Packer, groups: Sequence[Group], whole: bool = False) -> Plan:
        """Balance the tokens greedily: the largest piece goes first, to the replica that has the fewest so far.

        A piece is a group, or a part of one that is too large. With `whole`, no group is split.
        """
        replicas = self.world.size // self.replica_size
        prompt_costs = [packer.prompt_cost(prompt) for group in groups for prompt in _prompts_of(group)]
        budget = self.strategy.token_budget(max(prompt_costs, default=0))
        fair_share = math.ceil(sum(packer.cost([group]) for group in groups) / replicas)
        pieces = groups
        if not whole:
            pieces = [piece for group in groups for piece in packer.split(group, min(budget, fair_share))]
        costs = {piece: packer.cost([piece]) for piece in pieces}

        loads = [0] * replicas
        assigned: list[dict[Prompt, Group]] = [{} for _ in range(replicas)]
        for piece in sorted(pieces, key=lambda piece: -costs[piece]):
            replica = self._choose_replica(piece, costs[piece], loads)
            loads[replica] += costs[piece]
            # Pieces of one group that land on the same replica are joined, so that they share their prompt again.
            joined = assigned[replica].setdefault(piece.prompt, replace(piece, rollouts=[]))
            joined.rollouts += piece.rollouts
        return [packer.pack(list(by_prompt.values()), budget, whole) for by_prompt in assigned]

    def _choose_replica(self, piece: Group, cost: int, loads: list[int]) -> int:
        """The one with the least load; or the one that has the piece's media, if its load is not much greater."""
        least_loaded = loads.index(min(loads))
        if piece.media_rank is None:
            return least_loaded
        home = piece.media_rank // self.replica_size % len(loads)  # a resumed run may have fewer ranks
        return home if loads[home] <= loads[least_loaded] + _MOVE_COST * cost else least_loaded

    def _local_batches(self, plan: Plan) -> Iterator[MicroBatch]:
        """Under a sharded strategy all ranks must make equally many passes, so those with fewer run dummy batches."""
        batches = plan[self.world.rank // self.replica_size]
        for index in range(max(map(len, plan))):
            self.world.raise_if_interrupted()
            if index < len(batches):
                yield batches[index]
            elif self.strategy.is_sharded:
                yield [dummy_group()]

    def _load_media(self, batch: MicroBatch) -> MicroBatch:
        """Media that another rank has loaded, or an earlier step, is read from the dataset again."""
        loaded = []
        for group in batch:
            if group.media_rank is not None:
                if group.prompt not in self._with_media:
                    self._with_media[group.prompt] = self.dataset.restored(group.row, group.prompt)
                group = replace(group, prompt=self._with_media[group.prompt])
            loaded.append(group)
        return loaded


def _one_side(pairs: Sequence[Group], side: int) -> MicroBatch:
    """A dummy group has only one rollout, which then stands for both sides."""
    return [replace(pair, rollouts=pair.rollouts[side::2] or pair.rollouts) for pair in pairs]


def _prompts_of(group: Group) -> list[Prompt]:
    return [group.prompt, *(rollout.context for rollout in group.rollouts if rollout.context)]
