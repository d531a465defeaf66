"""Continuous batching over one preallocated cache."""

from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from lightrft_like.data.types import Group, Prompt, Rollout, read_at_end
from lightrft_like.engines.base import Request
from lightrft_like.engines.cache import Cache, Capacity
from lightrft_like.engines.sampling import Sample, Sampler
from lightrft_like.models.actor import Actor
from lightrft_like.models.attention import Call
from lightrft_like.models.batching import fed, rollouts_of


@dataclass
class _Resident:
    """A prompt in the cache."""

    slot: int
    samples: list[Sample]
    state: Tensor  # [hidden]: predicts the first token
    position: int  # of the first token


def bytes_per_token(actor: Actor) -> int:
    calls: list[Call] = []
    actor.backbone.prefill([Group(Prompt([0]), [read_at_end([])])], calls.append)
    return sum(4 * call.key.numel() + call.value.nbytes for call in calls)


def plan_capacity(
    requests: deque[Request], new_tokens: int, budget_tokens: int, max_sequences: int, episodes: int = 0
) -> Capacity:
    """Room for all the requests if the budget allows, and always for one sequence.

    `episodes` may each come back later as a request of its own, with a longer prompt.
    """
    longest = max(len(request.prompt.ids) + new_tokens if episodes else request.length for request in requests)
    group = 1 if episodes else max(len(request.seeds) for request in requests)
    sequences = min(max(episodes, sum(len(request.seeds) for request in requests)), max_sequences)
    # Twice the prompts that full groups would need, because a straggler keeps its prompt resident.
    affordable = budget_tokens * group // (2 * longest + group * new_tokens)
    sequences = max(1, min(sequences, affordable))
    prompts = min(max(episodes, len(requests)), max(1, 2 * sequences // group))
    return Capacity(prompts, max(longest, *(request.length for request in requests)), sequences, new_tokens)


class Scheduler:
    def __init__(self, actor: Actor, sampler: Sampler, capacity: Capacity, prefill_tokens: int) -> None:
        self.actor, self.sampler, self.capacity, self.prefill_tokens = actor, sampler, capacity, prefill_tokens
        self.cache = Cache(capacity, actor.backbone.device)
        self.residents: dict[Request, _Resident] = {}
        self.ready: deque[Sample] = deque()  # their prompt is resident, and they wait for a row
        self.running: list[Sample] = []  # a sample's index here is its row in the cache

    def step(self, waiting: deque[Request]) -> dict[Request, list[Rollout]]:
        """Admit what fits, add a token to every running sample, and return the requests that this completed."""
        self._admit(waiting)
        states = [self._decode()] if self.running else []
        while self.ready and len(self.running) < self.capacity.sequences:
            self.running.append(self.ready.popleft())
            states.append(self.residents[self.running[-1].request].state[None])
        if not states:
            return {}
        self.sampler.extend(self.running, self.actor.logits(torch.cat(states)))
        return self._retire()

    def _admit(self, waiting: deque[Request]) -> None:
        taken = {resident.slot for resident in self.residents.values()}
        free = (slot for slot in range(self.capacity.prompts) if slot not in taken)
        room = self.capacity.sequences - len(self.running) - len(self.ready)
        admitted: dict[int, Request] = {}
        while room > 0 and waiting and self._fits(waiting[0]) and (slot := next(free, None)) is not None:
            admitted[slot] = waiting.popleft()
            room -= len(admitted[slot].seeds)
        groups: dict[Prompt, Group] = {}
        slots: dict[Rollout, int] = {}
        for slot, request in admitted.items():
            slots[rollout := read_at_end(request.begun)] = slot
            groups.setdefault(request.prompt, Group(request.prompt, [])).rollouts.append(rollout)
        for batch in self.actor.backbone.packer.pack(list(groups.values()), self.prefill_tokens):
            writer = self.cache.writer(
                [(len(g.prompt.ids), [(slots[r], len(fed(r))) for r in g.rollouts]) for g in batch]
            )
            for rollout, state, position in zip(
                rollouts_of(batch), *self.actor.backbone.prefill(batch, writer), strict=True
            ):
                request = admitted[slots[rollout]]
                samples = [Sample(request, member) for member in range(len(request.seeds))]
                self.residents[request] = _Resident(slots[rollout], samples, state, position)
                self.ready += samples

    def _fits(self, request: Request) -> bool:
        """One that was submitted after the cache was sized may have to wait for the next cache."""
        return request.length <= self.capacity.prompt_tokens

    def _decode(self) -> Tensor:
        residents = [self.residents[sample.request] for sample in self.running]
        ages = [len(sample.ids) - 1 for sample in self.running]
        attend = self.cache.reader(
            [resident.slot for resident in residents],
            [sample.member for sample in self.running],
            [sample.request.length for sample in self.running],
            ages,
        )
        ids = [sample.ids[-1] for sample in self.running]
        positions = [resident.position + age for resident, age in zip(residents, ages, strict=True)]
        device = self.cache.device
        return self.actor.backbone.decode(
            torch.tensor(ids, device=device), torch.tensor(positions, device=device), attend
        )

    def _retire(self) -> dict[Request, list[Rollout]]:
        ended = [row for row, sample in enumerate(self.running) if sample.finish_reason]
        requests = dict.fromkeys(self.running[row].request for row in ended)
        count = len(self.running) - len(ended)
        holes = [row for row in ended if row < count]
        movers = [row for row in range(count, len(self.running)) if not self.running[row].finish_reason]
        if holes:
            self.cache.move(movers, holes, max(len(self.running[row].ids) for row in movers))
        for hole, mover in zip(holes, movers, strict=True):
            self.running[hole] = self.running[mover]
        del self.running[count:]
        return {
            request: [sample.rollout() for sample in self.residents.pop(request).samples]
            for request in requests
            if all(sample.finish_reason for sample in self.residents[request].samples)
        }
