"""Continuous batching over one preallocated cache."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from lightrft_like.data.types import Group, Prompt, Rollout, read_at_end
from lightrft_like.engines.base import Request
from lightrft_like.engines.native.cuda_graphs import Recorder
from lightrft_like.engines.native.decoder import Decoder
from lightrft_like.engines.native.kv_cache import Cache, Capacity, key_dtype
from lightrft_like.engines.native.prefix_cache import Parked, Parking
from lightrft_like.engines.sampling import Sample, Sampler
from lightrft_like.models.actor import Actor
from lightrft_like.models.attention import Call
from lightrft_like.models.batching import fed, rollouts_of


@dataclass
class _Resident:
    """A prompt in the cache."""

    slot: int
    samples: list[Sample]
    position: int  # of the first token


def bytes_per_token(actor: Actor) -> int:
    calls: list[Call] = []
    actor.backbone.prefill([Group(Prompt([0]), [read_at_end([])])], calls.append)
    return sum(key_dtype(call.value).itemsize * call.key.numel() + call.value.nbytes for call in calls)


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
    def __init__(
        self,
        actor: Actor,
        sampler: Sampler,
        capacity: Capacity,
        recorder: Recorder,
        prefill_tokens: int,
        keeps: Callable[[Request], bool],
        parking: Parking | None,
    ) -> None:
        """`keeps` says whether a request's prefill is to serve the update too."""
        self.actor, self.sampler, self.capacity = actor, sampler, capacity
        self.prefill_tokens, self.keeps, self.parking = prefill_tokens, keeps, parking
        self.cache = Cache(capacity, actor.backbone.device)
        self.decoder = Decoder(actor, sampler, self.cache, recorder)
        self.residents: dict[Request, _Resident] = {}
        self.ready: deque[Sample] = deque()  # they have their first token, and wait for a row
        self.running: list[Sample] = []  # a sample's index here is its row in the cache

    def step(self, waiting: deque[Request]) -> dict[Request, list[Rollout]]:
        """Admit what fits, extend every running sample, and return the requests that this completed."""
        touched = self._admit(waiting)
        while self.ready and len(self.running) < self.capacity.sequences:
            self.running.append(self.ready.popleft())
        if self.running:
            residents = [self.residents[sample.request] for sample in self.running]
            self.decoder.advance(self.running, [(resident.slot, resident.position) for resident in residents])
        return {
            request: [sample.rollout() for sample in self.residents.pop(request).samples]
            for request in dict.fromkeys(touched + self._retire())
            if all(sample.finish_reason for sample in self.residents[request].samples)
        }

    def _admit(self, waiting: deque[Request]) -> list[Request]:
        taken = {resident.slot for resident in self.residents.values()}
        free = (slot for slot in range(self.capacity.prompts) if slot not in taken)
        room = self.capacity.sequences - len(self.running) - len(self.ready)
        admitted: dict[int, Request] = {}
        while room > 0 and waiting and self._fits(waiting[0]) and (slot := next(free, None)) is not None:
            admitted[slot] = waiting.popleft()
            room -= len(admitted[slot].seeds)
        fresh: dict[int, Request] = {}
        resumed: list[tuple[int, Request, Parked]] = []
        for slot, request in admitted.items():
            if parked := self.parking and self.parking.take(request):
                row = request.length - parked.length + sum(r.length - p.length for _, r, p in resumed)
                if resumed and row > self.actor.backbone.packer.capped(self.prefill_tokens):
                    self._resume(resumed)
                    resumed = []
                resumed.append((slot, request, parked))
            elif self.keeps(request):  # in a row of its own, so that its graph is no other prompt's
                self._prefill({slot: request}, keep=True)
            else:
                fresh[slot] = request
        if resumed:
            self._resume(resumed)
        self._prefill(fresh)
        return list(admitted.values())

    def _prefill(self, requests: dict[int, Request], keep: bool = False) -> None:
        groups: dict[Prompt, Group] = {}
        slots: dict[Rollout, int] = {}
        for slot, request in requests.items():
            slots[rollout := read_at_end(request.begun)] = slot
            groups.setdefault(request.prompt, Group(request.prompt, [])).rollouts.append(rollout)
        for batch in self.actor.backbone.packer.pack(list(groups.values()), self.prefill_tokens):
            spans = [(len(group.prompt.ids), [(slots[r], len(fed(r))) for r in group.rollouts]) for group in batch]
            states, positions = self.actor.backbone.prefill(batch, self.cache.writer(spans), keep)
            self._settle({slots[r]: requests[slots[r]] for r in rollouts_of(batch)}, states, positions)

    def _resume(self, turns: list[tuple[int, Request, Parked]]) -> None:
        pieces = [
            (parked.cached, list(request.begun[len(parked.ids) :]), parked.position) for _, request, parked in turns
        ]
        writer = self.cache.writer([(p.cached, [(slot, request.length - p.length)]) for slot, request, p in turns])
        states = self.actor.backbone.resume(pieces, writer)
        self._settle({slot: request for slot, request, _ in turns}, states, [at + len(ids) for _, ids, at in pieces])

    def _settle(self, requests: dict[int, Request], states: Tensor, positions: list[int]) -> None:
        """Draw the first tokens. `states` has a row for each request."""
        rows: list[tuple[int, Sample]] = []
        for row, ((slot, request), position) in enumerate(zip(requests.items(), positions, strict=True)):
            samples = [Sample(request, member) for member in range(len(request.seeds))]
            self.residents[request] = _Resident(slot, samples, position)
            rows += [(row, sample) for sample in samples]
        logits = self.actor.logits(states)
        for start in range(0, len(rows), self.capacity.sequences):
            own = rows[start : start + self.capacity.sequences]
            self.sampler.extend([sample for _, sample in own], logits[[row for row, _ in own]])
        for _, sample in rows:
            if sample.finish_reason:
                self._park(sample, 0)
            else:
                self.ready.append(sample)

    def _park(self, sample: Sample, row: int) -> None:
        """A sample's last token has not been through the model."""
        request, resident, ids = sample.request, self.residents[sample.request], sample.ids[:-1]
        if self.parking and (cached := self.cache.copy_of(resident.slot, request.length, row, len(ids))):
            self.parking.add(Parked(request.prompt, [*request.begun, *ids], cached, resident.position + len(ids)))

    def _fits(self, request: Request) -> bool:
        """One that was submitted after the cache was sized may have to wait for the next cache."""
        return request.length <= self.capacity.prompt_tokens

    def _retire(self) -> list[Request]:
        ended = [row for row, sample in enumerate(self.running) if sample.finish_reason]
        requests = [self.running[row].request for row in ended]
        for row in ended:
            self._park(self.running[row], row)
        count = len(self.running) - len(ended)
        holes = [row for row in ended if row < count]
        movers = [row for row in range(count, len(self.running)) if not self.running[row].finish_reason]
        if holes:
            self.cache.move(movers, holes, max(len(self.running[row].ids) for row in movers))
        for hole, mover in zip(holes, movers, strict=True):
            self.running[hole] = self.running[mover]
        del self.running[count:]
        return requests
