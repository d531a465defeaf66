"""What vLLM and SGLang have in common: the cycle of waking and sleeping, and teams of ranks that share an engine."""

import itertools
import tempfile
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from lightrft_like.config import RolloutConfig
from lightrft_like.config.secrets import revealed
from lightrft_like.data.encoding.splicing import extended
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.types import Prompt, Rollout
from lightrft_like.distributed.stopping import Abandoned
from lightrft_like.engines.base import CPU_CACHE_GB, Engine, Request
from lightrft_like.engines.sampling import Sample, Sampler
from lightrft_like.engines.weight_sync import Named, stream_weights
from lightrft_like.errors import TrainingError, UserError
from lightrft_like.strategies import Runner, Strategy
from lightrft_like.strategies.placement import memory_of

_FREE_SHARE = 0.8  # the rest is for the layer being streamed, and for the engine's own passes
# Sent through os.environ, since both engines read it: they would look up the host's public address, and report use.
QUIET = {
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}


@dataclass(frozen=True)
class Draw:
    """One sample, as an engine is asked for it."""

    key: str  # starts with the team rank that wants it
    prompt: Prompt
    seed: int
    temperature: float
    max_new_tokens: int
    alternatives: int = 0  # how many of the likeliest first tokens to report


@dataclass(frozen=True)
class Drawn:
    key: str
    prompt_ids: list[int]  # as the engine's own processor expanded them
    ids: list[int]
    logprobs: list[float]
    alternatives: dict[int, float]  # their log-probs, if they were asked for


class ExternalEngine(Engine):
    name: str
    interruptible = False
    logprob_gap_causes = (
        "- the engine computes this architecture differently from transformers: compare with rollout.engine native\n"
        "- its processor gives other pixels, or other frame times, for the same media\n"
        "- rollout.engine_options quantise the weights or the cache; if that is meant, raise rollout.max_logprob_gap\n"
        "- a fault in one of its attention kernels: choose another in rollout.engine_options"
    )

    def __init__(self, config: RolloutConfig, pretrained: Pretrained, strategy: Strategy, limit: int | None) -> None:
        """`limit` is on a prompt's tokens."""
        self.config, self.pretrained, self.dtype, self.world = config, pretrained, strategy.dtype, strategy.world
        if limit is None:
            raise UserError(f"data.max_prompt_tokens: {self.name} needs it, since this model has no context length")
        self.length = limit + config.max_new_tokens
        self.team = self.world.team(config.tensor_parallel)
        self.sampler = Sampler(config, pretrained)
        self.unused_ids = list(range(pretrained.vocabulary, pretrained.config.get_text_config().vocab_size))
        self._folder = tempfile.TemporaryDirectory(prefix="lightrft-")
        self._numbers, self._audited = itertools.count(), False
        self._unsent: list[Draw] = []
        self._wanted: dict[str, tuple[Draw, list[Sample]]] = {}
        self._samples: dict[Request, list[Sample]] = {}

    def start(self) -> None:
        """The engine gets a folder without weights, and with the processor as the trainer has set it up."""
        self.pretrained.whole_config.save_pretrained(self._folder.name)
        self.pretrained.processor.save_pretrained(self._folder.name)
        self._make_room()
        free, total = memory_of(self.world.device)
        self._start(
            self._folder.name, self.config.memory_fraction or min(self.world.gather(_FREE_SHARE * free / total))
        )
        self._sleep()

    def close(self) -> None:
        self._folder.cleanup()

    def _options(self, fixed: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
        for key in sorted(fixed.keys() & self.config.engine_options.keys()):
            raise UserError(f"rollout.engine_options.{key}: the trainer sets this itself, to {fixed[key]!r:.60}")
        return defaults | revealed(self.config.engine_options, "rollout.engine_options") | fixed

    def _cache_bytes(self) -> int | None:
        size = self.config.cache_gb or (CPU_CACHE_GB if self.world.device.type == "cpu" else None)
        return int(size * 2**30) if size else None

    def _make_room(self) -> None:
        if self.world.device.type == "cuda":
            torch.cuda.empty_cache()  # what torch keeps for reuse is lost to the engine's allocator
        self.team.gather(None)

    @contextmanager
    def awake(self, model: Runner) -> Iterator[None]:
        """After an error the engine stays as it is: the job is ending, and the engine may be beyond answering."""
        self._make_room()
        self._wake("weights")
        if missed := self.world.concatenate(self._load(stream_weights(model), audit=not self._audited)):
            raise TrainingError(
                f"{len(set(missed))} of {self.name}'s parameters, such as {missed[0]}, got no value (or NaN) from "
                "the trainer's weights; use rollout.engine native for this model"
            )
        self._audited = True
        self._make_room()
        self._wake("kv_cache")
        yield
        self._sleep()

    def submit(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._samples[request] = samples = [Sample(request, member) for member in range(len(request.seeds))]
            prompt = self._portable(extended(request.prompt, list(request.begun)))
            if request.hot_start:  # the engine names the likeliest first tokens, and each sample draws its own
                self._ask(samples, prompt, 1.0, 1, self.config.first_token_top_k)
            for sample in () if request.hot_start else samples:
                self._ask([sample], prompt, request.temperature, self.sampler.longest(request.limit))

    def _ask(self, samples: list[Sample], prompt: Prompt, temperature: float, limit: int, top: int = 0) -> None:
        seed = int(samples[0].random.integers(2**62))
        self._unsent.append(
            draw := Draw(f"{self.team.rank}-{next(self._numbers)}", prompt, seed, temperature, limit, top)
        )
        self._wanted[draw.key] = draw, samples

    def _portable(self, prompt: Prompt) -> Prompt:
        """What the team's other ranks need of a prompt."""
        return replace(prompt, media={}, tower_outputs={})

    def collect(self, expecting: bool = False) -> dict[Request, list[Rollout]] | None:
        own, self._unsent = (self._unsent, bool(self._wanted), expecting, self.world.stop.signal), []
        draws, busy, expected, signals = zip(*self.team.gather(own), strict=True)
        if any(signals):
            raise Abandoned
        if not any(busy):
            return {} if any(expected) else None
        finished = {}
        for drawn in self._work([draw for part in draws for draw in part]):
            if drawn.key in self._wanted:
                draw, samples = self._wanted.pop(drawn.key)
                self._check(draw, drawn)
                for sample in samples:
                    self._extend(sample, draw, drawn)
                request = samples[0].request
                if all(sample.finish_reason for sample in self._samples[request]):
                    finished[request] = [sample.rollout() for sample in self._samples.pop(request)]
        return finished

    def _extend(self, sample: Sample, draw: Draw, drawn: Drawn) -> None:
        request, sampler = sample.request, self.sampler
        if draw.alternatives:
            likeliest = sorted(drawn.alternatives.items(), key=lambda item: -item[1])[: draw.alternatives]
            token, logprob = sampler.draw_hot(dict(likeliest), sample.random)
            sample.ids, sample.logprobs = [token], [logprob]
            sample.finish_reason = sampler.finish_reason(sample.ids, request.limit)
            if not sample.finish_reason:
                limit = self.sampler.longest(request.limit)
                self._ask([sample], extended(draw.prompt, [token]), request.temperature, limit - 1)
            return
        ids, logprobs = sample.ids + drawn.ids, sample.logprobs + drawn.logprobs
        # The engine cannot see a stop string that begins in a token which it got as part of the prompt.
        early = (n for n in range(1, min(len(ids), sampler.tail + 1)) if sampler.finish_reason(ids[:n], request.limit))
        end = next(early, len(ids))
        sample.ids, sample.logprobs = ids[:end], logprobs[:end]
        sample.finish_reason = sampler.finish_reason(sample.ids, request.limit) or "length"

    def _check(self, draw: Draw, drawn: Drawn) -> None:
        ours, theirs = draw.prompt.ids, drawn.prompt_ids
        if ours != theirs:
            place = next(i for i, pair in enumerate(itertools.zip_longest(ours, theirs)) if pair[0] != pair[1])
            raise TrainingError(
                f"{self.name} made {len(theirs)} tokens of a prompt that has {len(ours)} for the trainer, and they "
                f"differ from token {place} on; use rollout.engine native. The prompt: {draw.prompt.text!r:.200}"
            )
        if not np.isfinite(drawn.logprobs).all():
            raise TrainingError(f"{self.name}'s log-probs are not finite; if the model diverged, lower its rate")

    @abstractmethod
    def _start(self, folder: str, fraction: float) -> None:
        """`fraction` is of the device's whole memory."""

    @abstractmethod
    def _wake(self, part: str) -> None: ...

    @abstractmethod
    def _load(self, weights: Iterator[Named], audit: bool) -> list[str]:
        """Also empties every cache. With `audit`, returns the engine's parameters that the weights did not fill."""

    @abstractmethod
    def _sleep(self) -> None: ...

    @abstractmethod
    def _work(self, draws: list[Draw]) -> list[Drawn]:
        """Add the whole team's new draws, run briefly, and return the whole team's finished ones."""
