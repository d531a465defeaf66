"""The built-in engine, which samples from the trainer's own modules."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from lightrft_like import kernels
from lightrft_like.config import RolloutConfig
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.types import Rollout
from lightrft_like.engines.base import CPU_CACHE_GB, Engine, Request
from lightrft_like.engines.native.cuda_graphs import Recorder
from lightrft_like.engines.native.packed_weights import packed_projections
from lightrft_like.engines.native.prefix_cache import Parking
from lightrft_like.engines.native.scheduler import Scheduler, bytes_per_token, plan_capacity
from lightrft_like.engines.native.stock import generate_seq2seq, generate_stock
from lightrft_like.engines.sampling import Sampler
from lightrft_like.models.actor import Actor
from lightrft_like.models.hooks import forward_replaced
from lightrft_like.models.lora import base_layer
from lightrft_like.strategies import Runner, Strategy
from lightrft_like.strategies.placement import memory_of

_MAX_SEQUENCES = 1024  # bounds the [sequences, vocabulary] logits
_SEQ2SEQ_SEQUENCES = 128
_PACKING_PAYS_FROM = 16  # new tokens
_KEEPING_PAYS_FROM = 512  # tokens and patches of a prompt
_KEPT_PASSES = 2  # the prefills that wait for the update take at most the memory of this many passes


class NativeEngine(Engine):
    def __init__(self, config: RolloutConfig, pretrained: Pretrained, strategy: Strategy) -> None:
        self.config, self.strategy = config, strategy
        self.sampler = Sampler(config, pretrained)
        self.recorder = Recorder(strategy.world.device)
        self._actor: Actor | None = None
        self._scheduler: Scheduler | None = None
        self._parking: Parking | None = None
        self._token_bytes = self._keeping_room = 0
        self._open = self._most = 0  # samples that are unfinished, and the most that have been so at once
        self._waiting: deque[Request] = deque()
        self._unshared: deque[Request] = deque()

    @contextmanager
    def awake(self, model: Runner) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(model.active())
            self._actor = whole = stack.enter_context(model.whole())
            whole.backbone.prefills.clear()
            self._keeping_room = _KEPT_PASSES * self.strategy.token_budget(0) * self._can_keep(whole)
            # One autocast block for the whole rollout, within which each weight is cast only once.
            stack.enter_context(self.strategy.autocast())
            head, dtype = whole.backbone.model.get_output_embeddings(), self.strategy.dtype
            table = base_layer(head) if hasattr(head, "lora_A") else head  # an adapter's own part must still run
            if table.weight.dtype != dtype and not table.weight.requires_grad:  # autocast keeps no cast of it
                projection = partial(torch.nn.functional.linear, weight=table.weight.to(dtype), bias=table.bias)
                stack.enter_context(forward_replaced(table, projection))
            if self._packing_pays():
                modules = [*whole.backbone.decoder.modules(), head]
                stack.enter_context(packed_projections(list(dict.fromkeys(modules))))
            try:
                yield
            finally:
                self._actor = self._scheduler = self._parking = None
                self._open = self._most = 0
                self._waiting.clear()
                self._unshared.clear()

    def submit(self, requests: Sequence[Request]) -> None:
        assert self._actor is not None, "the engine is asleep"
        packer = self._actor.backbone.packer
        for request in requests:
            longest = request.length + self.sampler.longest(request.limit)
            shared = packer.shared and packer.capped(longest) == longest
            (self._waiting if shared else self._unshared).append(request)
            self._open += shared * len(request.seeds)
        self._most = max(self._most, self._open)

    @torch.no_grad()
    def collect(self, expecting: bool = False) -> dict[Request, list[Rollout]] | None:
        assert self._actor is not None, "the engine is asleep"
        while self._waiting or self._scheduler:
            self._scheduler = self._scheduler or self._make_scheduler(self._actor, expecting)
            finished = self._scheduler.step(self._waiting)
            self._open -= sum(map(len, finished.values()))
            if not self._scheduler.residents and not (finished and self._waiting):
                self._scheduler = None
            if finished or expecting:
                return finished
        if self._unshared and self.sampler.pretrained.seq2seq:
            count = max(1, _SEQ2SEQ_SEQUENCES // len(self._unshared[0].seeds))
            requests = [self._unshared.popleft() for _ in range(min(count, len(self._unshared)))]
            return generate_seq2seq(self._actor, self.sampler, requests)
        if self._unshared:
            request = self._unshared.popleft()
            return {request: generate_stock(self._actor, self.sampler, request)}
        return {} if expecting else None

    def _make_scheduler(self, actor: Actor, expecting: bool) -> Scheduler:
        self._token_bytes = self._token_bytes or bytes_per_token(actor)
        tokens, rows = self._cache_bytes() // self._token_bytes, actor.backbone.packer.capped(_MAX_SEQUENCES)
        if expecting:  # half is for episodes between their turns
            tokens //= 2
            self._parking = self._parking or Parking(tokens)
        capacity = plan_capacity(self._waiting, self.config.max_new_tokens, tokens, rows, self._most * expecting)
        budget = self.strategy.token_budget(0)
        return Scheduler(actor, self.sampler, capacity, self.recorder, budget, self._keeps, self._parking)

    def _can_keep(self, actor: Actor) -> bool:
        """Only the trainer's own weights can take a gradient, and not through casts that autocast made without one."""
        plain = self.strategy.dtype == torch.float32 and not self.strategy.lockstep
        return plain and self.strategy.world.device.type == "cpu" and actor.backbone.can_keep_prefills

    def _keeps(self, request: Request) -> bool:
        assert self._actor is not None
        cost = self._actor.backbone.packer.prompt_cost(request.prompt)
        keep = request.trains and not request.begun and _KEEPING_PAYS_FROM <= cost <= self._keeping_room
        self._keeping_room -= keep * cost
        return keep

    def _cache_bytes(self) -> int:
        device = self.strategy.world.device
        if self.config.cache_gb or device.type != "cuda":
            return int((self.config.cache_gb or CPU_CACHE_GB) * 2**30)
        free, total = memory_of(device)
        return int(self.config.memory_fraction * total if self.config.memory_fraction else free // 2)

    @property
    def speed_ups(self) -> str:
        """For `doctor`."""
        used = {
            "CUDA graphs, if the model never makes the host wait": self.recorder.usable,
            "packed weights": self._packing_pays(),
        }
        return ", ".join(name for name, on in used.items() if on) or "ordinary products"

    def _packing_pays(self) -> bool:
        suited = kernels.serve(torch.empty(0, dtype=self.strategy.dtype, device=self.strategy.world.device))
        return suited and self.config.max_new_tokens >= _PACKING_PAYS_FROM
