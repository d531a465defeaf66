"""Continuous batching over one preallocated KV cache: finished sequences leave, and waiting ones take their slots."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from lightrft_like import kernels
from lightrft_like.data.types import Group, Prompt, Rollout, read_at_end
from lightrft_like.engines.base import Request
from lightrft_like.engines.native.cuda_graphs import GraphRecorder
from lightrft_like.engines.native.decoder import Decoder
from lightrft_like.engines.native.kv_cache import Capacity, KVCache, PrefillGroup
from lightrft_like.engines.native.prefill import Continuation, prefill, prefill_continuations
from lightrft_like.engines.native.prefix_cache import CachedPrefix, PrefixCache
from lightrft_like.engines.sampling import Sample, Sampler
from lightrft_like.kernels.types import AttentionCall
from lightrft_like.models.actor import Actor
from lightrft_like.models.batching import response_input_ids, rollouts_of


@dataclass
class _ActiveRequest:
    """A request whose prompt is in the KV cache."""

    prompt_slot: int
    samples: list[Sample]
    first_position: int  # of its samples' first token


class _PrefixHit(NamedTuple):
    prompt_slot: int
    request: Request
    prefix: CachedPrefix

    @property
    def new_tokens(self) -> int:
        return self.request.length - self.prefix.length


def kv_bytes_per_token(actor: Actor) -> int:
    """Measured by a prefill of one token."""
    calls: list[AttentionCall] = []
    prefill(actor.backbone, [Group(Prompt([0]), [read_at_end([])])], calls.append)
    return sum(kernels.key_cache_dtype(call.value).itemsize * call.key.numel() + call.value.nbytes for call in calls)


def plan_capacity(
    requests: deque[Request], new_tokens: int, budget_tokens: int, max_sequences: int, episodes: int = 0
) -> Capacity:
    """A KV cache for all the requests if the budget allows, and always for at least one sequence.

    `episodes` counts the samples that may each come back as a request of its own, with a longer prompt.
    """
    longest_request = max(request.length for request in requests)
    if episodes:
        prompt_tokens = max(len(request.prompt.ids) for request in requests) + new_tokens
        group_size = 1
    else:
        prompt_tokens = longest_request
        group_size = max(len(request.seeds) for request in requests)
    wanted = max(episodes, sum(len(request.seeds) for request in requests))
    # A group gets two prompt slots, because one slow sample holds its slot while the next group starts.
    affordable = budget_tokens * group_size // (2 * prompt_tokens + group_size * new_tokens)
    sequences = max(1, min(wanted, max_sequences, affordable))
    prompts = min(max(episodes, len(requests)), max(1, 2 * sequences // group_size))
    return Capacity(prompts, max(prompt_tokens, longest_request), sequences, new_tokens)


class Scheduler:
    def __init__(
        self,
        actor: Actor,
        sampler: Sampler,
        capacity: Capacity,
        recorder: GraphRecorder,
        prefill_tokens: int,
        keeps_prefill: Callable[[Request], bool],
        prefix_cache: PrefixCache | None,
    ) -> None:
        """`prefill_tokens` is a prefill pass's budget. `keeps_prefill` says which prefills the update is to reuse."""
        self.actor = actor
        self.sampler = sampler
        self.capacity = capacity
        self.prefill_tokens = prefill_tokens
        self.keeps_prefill = keeps_prefill
        self.prefix_cache = prefix_cache
        self.cache = KVCache(capacity, actor.backbone.device)
        self.decoder = Decoder(actor, sampler, self.cache, recorder)
        self.active: dict[Request, _ActiveRequest] = {}
        self.ready: deque[Sample] = deque()  # they have their first token, and wait for a response slot
        self.running: list[Sample] = []  # a sample's index here is its response slot

    def step(self, waiting: deque[Request]) -> dict[Request, list[Rollout]]:
        """Prefills the requests that fit, extends every running sample, and returns the requests that are complete."""
        admitted = self._admit(waiting)
        self._prefill_admitted(admitted)
        while self.ready and len(self.running) < self.capacity.sequences:
            self.running.append(self.ready.popleft())
        if self.running:
            owners = [self.active[sample.request] for sample in self.running]
            self.decoder.advance(self.running, [(owner.prompt_slot, owner.first_position) for owner in owners])
        complete = {}
        # A request that was just admitted is complete if all its samples ended with their first token.
        for request in dict.fromkeys([*admitted.values(), *self._remove_finished()]):
            if all(sample.finish_reason for sample in self.active[request].samples):
                complete[request] = [sample.rollout() for sample in self.active.pop(request).samples]
        return complete

    def _admit(self, waiting: deque[Request]) -> dict[int, Request]:
        """Takes requests from the front of the queue while there is room, and returns them by prompt slot."""
        free_sequences = self.capacity.sequences - len(self.running) - len(self.ready)
        admitted: dict[int, Request] = {}
        if free_sequences <= 0 or not waiting:
            return admitted
        taken = {active.prompt_slot for active in self.active.values()}
        for slot in range(self.capacity.prompts):
            # A request that was submitted after the KV cache was sized may be too long, and waits for the next cache.
            if free_sequences <= 0 or not waiting or waiting[0].length > self.capacity.prompt_tokens:
                break
            if slot not in taken:
                admitted[slot] = waiting.popleft()
                free_sequences -= len(admitted[slot].seeds)
        return admitted

    def _prefill_admitted(self, admitted: dict[int, Request]) -> None:
        misses: dict[int, Request] = {}
        hits: list[_PrefixHit] = []
        for slot, request in admitted.items():
            prefix = self.prefix_cache.take(request) if self.prefix_cache else None
            if prefix:
                hit = _PrefixHit(slot, request, prefix)
                row_length = sum(other.new_tokens for other in hits) + hit.new_tokens
                if hits and row_length > self.actor.backbone.packer.below_switch(self.prefill_tokens):
                    self._prefill_hits(hits)
                    hits = []
                hits.append(hit)
            elif self.keeps_prefill(request):  # in a pass of its own, so that no other prompt is in its autograd graph
                self._prefill({slot: request}, keep_for_update=True)
            else:
                misses[slot] = request
        if hits:
            self._prefill_hits(hits)
        if misses:
            self._prefill(misses)

    def _prefill(self, requests: dict[int, Request], keep_for_update: bool = False) -> None:
        """`requests` is by prompt slot. Those with the same prompt form a group, and so run that prompt once."""
        groups: dict[Prompt, Group] = {}
        slots: dict[Rollout, int] = {}
        for slot, request in requests.items():
            rollout = read_at_end(request.begun)
            slots[rollout] = slot
            groups.setdefault(request.prompt, Group(request.prompt, [])).rollouts.append(rollout)
        for batch in self.actor.backbone.packer.pack(list(groups.values()), self.prefill_tokens):
            row = []
            for group in batch:
                continuing = [(slots[rollout], len(response_input_ids(rollout))) for rollout in group.rollouts]
                row.append(PrefillGroup(len(group.prompt.ids), continuing))
            states, positions = prefill(self.actor.backbone, batch, self.cache.prefill_writer(row), keep_for_update)
            batch_slots = [slots[rollout] for rollout in rollouts_of(batch)]
            self._sample_first_tokens({slot: requests[slot] for slot in batch_slots}, states, positions)

    def _prefill_hits(self, hits: list[_PrefixHit]) -> None:
        continuations = [
            Continuation(prefix.keys_and_values, list(request.begun[len(prefix.ids) :]), prefix.next_position)
            for _, request, prefix in hits
        ]
        row = [PrefillGroup(hit.prefix.keys_and_values, [(hit.prompt_slot, hit.new_tokens)]) for hit in hits]
        states = prefill_continuations(self.actor.backbone, continuations, self.cache.prefill_writer(row))
        positions = [hit.prefix.next_position + hit.new_tokens for hit in hits]
        self._sample_first_tokens({hit.prompt_slot: hit.request for hit in hits}, states, positions)

    def _sample_first_tokens(self, requests: dict[int, Request], states: Tensor, positions: list[int]) -> None:
        """`requests` is by prompt slot. `states` [requests, hidden] and `positions` come from their prefill."""
        samples: list[Sample] = []
        rows: list[int] = []  # each sample's row in `states`
        for row, ((slot, request), position) in enumerate(zip(requests.items(), positions, strict=True)):
            group = [Sample(request, member) for member in range(len(request.seeds))]
            self.active[request] = _ActiveRequest(slot, group, position)
            samples += group
            rows += [row] * len(group)
        logits = self.actor.logits(states)
        for start in range(0, len(samples), self.capacity.sequences):  # bounds the [samples, vocabulary] logits
            chunk = slice(start, start + self.capacity.sequences)
            self.sampler.extend(samples[chunk], logits[rows[chunk]])
        for sample in samples:
            if sample.finish_reason:
                self._cache_prefix(sample, response_slot=0)  # it has no slot, and none of the slot's tokens are read
            else:
                self.ready.append(sample)

    def _cache_prefix(self, sample: Sample, response_slot: int) -> None:
        """Keeps a finished sample's keys and values for its episode's next turn."""
        if self.prefix_cache is None:
            return
        request = sample.request
        active = self.active[request]
        ids = sample.ids[:-1]  # the last token has not been through the model
        copied = self.cache.copy_sequence(active.prompt_slot, request.length, response_slot, len(ids))
        if copied:
            next_position = active.first_position + len(ids)
            self.prefix_cache.add(CachedPrefix(request.prompt, [*request.begun, *ids], copied, next_position))

    def _remove_finished(self) -> list[Request]:
        """Frees the slots of finished samples, and returns their requests."""
        finished = [slot for slot, sample in enumerate(self.running) if sample.finish_reason]
        requests = [self.running[slot].request for slot in finished]
        for slot in finished:
            self._cache_prefix(self.running[slot], slot)
        # The last running samples move into the holes, so that the slots in use stay contiguous.
        remaining = len(self.running) - len(finished)
        holes = [slot for slot in finished if slot < remaining]
        moved = [slot for slot in range(remaining, len(self.running)) if not self.running[slot].finish_reason]
        if holes:
            self.cache.move_responses(moved, holes, max(len(self.running[slot].ids) for slot in moved))
        for hole, slot in zip(holes, moved, strict=True):
            self.running[hole] = self.running[slot]
        del self.running[remaining:]
        return requests
