"""The built-in engine, which samples from the trainer's own modules, and so needs no weight sync."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from lightrft_like import kernels
from lightrft_like.config import RolloutConfig
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.types import Rollout
from lightrft_like.engines.base import CPU_CACHE_GB, Engine, Request
from lightrft_like.engines.native.cuda_graphs import GraphRecorder
from lightrft_like.engines.native.packed_weights import packed_linear_layers
from lightrft_like.engines.native.prefix_cache import PrefixCache
from lightrft_like.engines.native.scheduler import Scheduler, kv_bytes_per_token, plan_capacity
from lightrft_like.engines.native.stock import generate_seq2seq, generate_stock
from lightrft_like.engines.sampling import Sampler
from lightrft_like.models.actor import Actor
from lightrft_like.models.hooks import forward_replaced
from lightrft_like.peft_internals import base_layer, has_lora
from lightrft_like.strategies import Runner, Strategy
from lightrft_like.strategies.placement import memory_of

_MAX_SEQUENCES = 1024  # bounds the [sequences, vocabulary] logits
_SEQ2SEQ_SEQUENCES = 128
_MIN_NEW_TOKENS_TO_PACK = 16  # shorter rollouts do not win back the time that packing the weights takes
# A long prompt's prefill can keep its autograd graph, so that the update does not run that prompt again.
_MIN_PROMPT_COST_TO_KEEP = 512  # tokens and patches
_KEPT_MICRO_BATCHES = 2  # all kept prefills together take at most the memory of this many micro-batches


class NativeEngine(Engine):
    name = "native"

    def __init__(self, config: RolloutConfig, pretrained: Pretrained, strategy: Strategy) -> None:
        self.config = config
        self.strategy = strategy
        self.sampler = Sampler(config, pretrained)
        self.recorder = GraphRecorder(strategy.world.device)
        self._kv_bytes_per_token = 0
        self._reset()

    def _reset(self) -> None:
        """Drops all that belongs to one rollout phase, with the KV cache."""
        self._actor: Actor | None = None
        self._scheduler: Scheduler | None = None
        self._prefix_cache: PrefixCache | None = None
        self._waiting: deque[Request] = deque()  # for the scheduler
        self._waiting_for_stock: deque[Request] = deque()  # those that cannot use shared-prompt attention
        self._unfinished_samples = 0
        self._peak_unfinished_samples = 0
        self._tokens_left_to_keep = 0

    @contextmanager
    def awake(self, model: Runner) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(model.active())
            actor = stack.enter_context(model.unsharded())
            self._actor = actor
            actor.backbone.prefills.clear()
            if self._can_keep_prefills(actor):
                self._tokens_left_to_keep = _KEPT_MICRO_BATCHES * self.strategy.token_budget(0)
            # One autocast block for the whole rollout, within which each weight is cast only once.
            stack.enter_context(self.strategy.autocast())
            head = actor.backbone.model.get_output_embeddings()
            stack.enter_context(_frozen_head_cast_once(head, self.strategy.dtype))
            if self._packs_weights():
                modules = dict.fromkeys([*actor.backbone.decoder.modules(), head])
                stack.enter_context(packed_linear_layers(list(modules)))
            try:
                yield
            finally:
                self._reset()

    def submit(self, requests: Sequence[Request]) -> None:
        assert self._actor is not None, "the engine is asleep"
        packer = self._actor.backbone.packer
        for request in requests:
            max_length = request.length + self.sampler.longest(request.limit)
            if packer.shared and packer.below_switch(max_length) == max_length:
                self._waiting.append(request)
                self._unfinished_samples += len(request.seeds)
            else:
                self._waiting_for_stock.append(request)
        self._peak_unfinished_samples = max(self._peak_unfinished_samples, self._unfinished_samples)

    @torch.no_grad()
    def collect(self, expecting: bool = False) -> dict[Request, list[Rollout]] | None:
        assert self._actor is not None, "the engine is asleep"
        while self._waiting or self._scheduler:
            if self._scheduler is None:
                self._scheduler = self._make_scheduler(self._actor, expecting)
            finished = self._scheduler.step(self._waiting)
            self._unfinished_samples -= sum(map(len, finished.values()))
            # An empty KV cache is freed, unless it has just made room for requests that wait. If it is empty and has
            # finished nothing, the next request is too long for it, and gets a new cache.
            if not self._scheduler.active and not (finished and self._waiting):
                self._scheduler = None
            if finished or expecting:
                return finished
        if self._waiting_for_stock:
            return self._generate_with_stock_model(self._actor)
        return {} if expecting else None

    def _generate_with_stock_model(self, actor: Actor) -> dict[Request, list[Rollout]]:
        waiting = self._waiting_for_stock
        if self.sampler.pretrained.seq2seq:
            count = min(len(waiting), max(1, _SEQ2SEQ_SEQUENCES // len(waiting[0].seeds)))
            return generate_seq2seq(actor, self.sampler, [waiting.popleft() for _ in range(count)])
        request = waiting.popleft()
        return {request: generate_stock(actor, self.sampler, request)}

    def _make_scheduler(self, actor: Actor, expects_more_turns: bool) -> Scheduler:
        if not self._kv_bytes_per_token:
            self._kv_bytes_per_token = kv_bytes_per_token(actor)
        tokens = self._kv_cache_bytes() // self._kv_bytes_per_token
        episodes = 0
        if expects_more_turns:
            episodes = self._peak_unfinished_samples
            tokens //= 2  # the prefix cache gets the other half
            if self._prefix_cache is None:
                self._prefix_cache = PrefixCache(tokens)
        max_sequences = actor.backbone.packer.below_switch(_MAX_SEQUENCES)  # a decode step is one row of this length
        capacity = plan_capacity(self._waiting, self.config.max_new_tokens, tokens, max_sequences, episodes)
        budget = self.strategy.token_budget(0)
        return Scheduler(actor, self.sampler, capacity, self.recorder, budget, self._keeps_prefill, self._prefix_cache)

    def _can_keep_prefills(self, actor: Actor) -> bool:
        """Gradients must reach the trainer's own weights: not a gathered copy, nor a cast that autocast has cached."""
        strategy = self.strategy
        uses_own_weights = strategy.dtype == torch.float32 and not strategy.is_sharded
        return uses_own_weights and strategy.world.device.type == "cpu" and actor.backbone.can_keep_prefills

    def _keeps_prefill(self, request: Request) -> bool:
        """Decides whether the update is to reuse this request's prefill, and if so, counts its memory."""
        assert self._actor is not None
        cost = self._actor.backbone.packer.prompt_cost(request.prompt)
        if not request.trains or request.begun or not _MIN_PROMPT_COST_TO_KEEP <= cost <= self._tokens_left_to_keep:
            return False
        self._tokens_left_to_keep -= cost
        return True

    def _kv_cache_bytes(self) -> int:
        device = self.strategy.world.device
        if self.config.cache_gb or device.type != "cuda":
            return int((self.config.cache_gb or CPU_CACHE_GB) * 2**30)
        free, total = memory_of(device)
        return int(self.config.memory_fraction * total if self.config.memory_fraction else free // 2)

    @property
    def speed_ups(self) -> str:
        """For `doctor`."""
        used = []
        if self.recorder.usable:
            used.append("CUDA graphs, if the model has no host sync")
        if self._packs_weights():
            used.append("packed weights")
        return ", ".join(used) or "ordinary products"

    def _packs_weights(self) -> bool:
        has_kernel = kernels.has_packed_linear(self.strategy.world.device, self.strategy.dtype)
        return has_kernel and self.config.max_new_tokens >= _MIN_NEW_TOKENS_TO_PACK


def _frozen_head_cast_once(head: Any, dtype: torch.dtype) -> AbstractContextManager[None]:
    """Autocast caches only the casts of weights that train. It would cast a frozen output layer at every step."""
    linear = base_layer(head) if has_lora(head) else head  # an adapter's own part must still run
    if linear.weight.dtype == dtype or linear.weight.requires_grad:
        return nullcontext()
    return forward_replaced(
        linear, partial(torch.nn.functional.linear, weight=linear.weight.to(dtype), bias=linear.bias)
    )
