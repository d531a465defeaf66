"""What vLLM and SGLang have in common: waking, weight sync and sleeping, and ranks that share a tensor-parallel engine.

Each rank of a tensor-parallel group has prompts of its own. In `collect` the ranks pool their requests, the engine runs
them all, and each rank keeps the outputs that it asked for.
"""

import itertools
import tempfile
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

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
from lightrft_like.engines.weight_sync import NamedTensor, stream_weights
from lightrft_like.errors import TrainingError, UserError
from lightrft_like.strategies import Runner, Strategy
from lightrft_like.strategies.placement import memory_of

MemoryTag = Literal["weights", "kv_cache"]
# The engine's default share of the free memory. The rest is for the layer being synced, and for its activations.
_SHARE_OF_FREE_MEMORY = 0.8
# Without these environment variables, the engines would look up the host's public address and report their usage.
OFFLINE_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}


@dataclass(frozen=True)
class EngineRequest:
    """One sequence, as vLLM or SGLang is asked for it."""

    request_id: str  # unique within the tensor-parallel group
    prompt: Prompt
    seed: int
    temperature: float
    max_new_tokens: int
    num_top_logprobs: int = 0  # for FIRE: how many of the likeliest first tokens to report


@dataclass(frozen=True)
class EngineOutput:
    request_id: str
    prompt_ids: list[int]  # as the engine's own processor expanded them
    ids: list[int]
    logprobs: list[float]
    top_logprobs: dict[int, float]  # of the likeliest first tokens, if they were asked for


class ExternalEngine(Engine):
    interruptible = False
    logprob_gap_causes = (
        "- the engine computes this architecture differently from transformers: compare with rollout.engine native\n"
        "- its processor gives other pixels, or other frame times, for the same media\n"
        "- rollout.engine_options quantise the weights or the cache; if that is meant, raise rollout.max_logprob_gap\n"
        "- a fault in one of its attention kernels: choose another in rollout.engine_options"
    )

    def __init__(
        self, config: RolloutConfig, pretrained: Pretrained, strategy: Strategy, max_prompt_tokens: int | None
    ) -> None:
        if max_prompt_tokens is None:
            raise UserError(f"data.max_prompt_tokens: {self.name} needs it, since this model has no context length")
        self.config = config
        self.pretrained = pretrained
        self.dtype = strategy.dtype
        self.world = strategy.world
        self.max_model_len = max_prompt_tokens + config.max_new_tokens
        self.tp_group = self.world.subgroup(config.tensor_parallel)
        self.sampler = Sampler(config, pretrained)
        # Many models have more output rows than the tokenizer has tokens. Those ids must never be sampled.
        self.unused_ids = list(range(pretrained.vocabulary, pretrained.config.get_text_config().vocab_size))
        self._folder = tempfile.TemporaryDirectory(prefix="lightrft-")
        self._weight_sync_checked = False
        self._request_numbers = itertools.count()
        self._unsent: list[EngineRequest] = []
        # This rank's unanswered requests by id, each with the samples that its output goes to.
        self._in_flight: dict[str, tuple[EngineRequest, list[Sample]]] = {}
        self._samples: dict[Request, list[Sample]] = {}

    @classmethod
    def limitation(cls, config: RolloutConfig, pretrained: Pretrained) -> str | None:
        """Why the engine cannot serve this model with these settings, or None if it can."""
        if pretrained.seq2seq:
            return f"{cls.name} does not sample from an encoder-decoder model"
        return None

    def start(self) -> None:
        """The engine starts from a folder without weights, which has the processor as the trainer has set it up."""
        self.pretrained.whole_config.save_pretrained(self._folder.name)
        self.pretrained.processor.save_pretrained(self._folder.name)
        self._release_cached_memory()
        memory_fraction = self.config.memory_fraction
        if memory_fraction is None:
            free, total = memory_of(self.world.device)
            memory_fraction = min(self.world.gather(_SHARE_OF_FREE_MEMORY * free / total))
        self._start(self._folder.name, memory_fraction)
        self._sleep()

    def close(self) -> None:
        self._folder.cleanup()

    def _merge_options(self, fixed: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
        """The user's `engine_options` may override `defaults`, but nothing in `fixed`."""
        clashes = fixed.keys() & self.config.engine_options.keys()
        if clashes:
            key = min(clashes)
            raise UserError(f"rollout.engine_options.{key}: the trainer sets this itself, to {fixed[key]!r:.60}")
        return defaults | revealed(self.config.engine_options, "rollout.engine_options") | fixed

    def _kv_cache_bytes(self) -> int | None:
        """None lets the engine size its KV cache by its share of the GPU."""
        if self.config.cache_gb:
            return int(self.config.cache_gb * 2**30)
        return CPU_CACHE_GB * 2**30 if self.world.device.type == "cpu" else None

    def _release_cached_memory(self) -> None:
        """The engine has an allocator of its own, which cannot use the memory that torch keeps for reuse."""
        if self.world.device.type == "cuda":
            torch.cuda.empty_cache()
        self.tp_group.gather(None)  # a barrier, since the engine allocates on all of the group's devices at once

    @contextmanager
    def awake(self, model: Runner) -> Iterator[None]:
        """After an error the engine is not put to sleep: the job is ending, and the engine may no longer answer."""
        self._release_cached_memory()
        self._wake("weights")
        self._sync_weights(model)
        self._release_cached_memory()
        self._wake("kv_cache")
        yield
        self._sleep()

    def _sync_weights(self, model: Runner) -> None:
        """The first sync also checks that it reaches every one of the engine's parameters."""
        missed_here = self._load_weights(stream_weights(model), check=not self._weight_sync_checked)
        missed = self.world.concatenate(missed_here)
        if missed:
            raise TrainingError(
                f"{len(set(missed))} of {self.name}'s parameters, such as {missed[0]}, got no value (or NaN) from "
                "the trainer's weights; use rollout.engine native for this model"
            )
        self._weight_sync_checked = True

    def submit(self, requests: Sequence[Request]) -> None:
        for request in requests:
            samples = [Sample(request, member) for member in range(len(request.seeds))]
            self._samples[request] = samples
            prompt = self._prompt_to_send(extended(request.prompt, list(request.begun)))
            if request.hot_start:
                # FIRE sampling draws the first token at a high temperature, and takes two rounds here.
                # This one only asks for the likeliest first tokens, once for the whole group.
                top_k = self.config.first_token_top_k
                self._enqueue(samples, prompt, temperature=1.0, max_new_tokens=1, num_top_logprobs=top_k)
            else:
                for sample in samples:
                    self._enqueue([sample], prompt, request.temperature, self.sampler.longest(request.limit))

    def _enqueue(
        self, samples: list[Sample], prompt: Prompt, temperature: float, max_new_tokens: int, num_top_logprobs: int = 0
    ) -> None:
        request_id = f"{self.tp_group.rank}-{next(self._request_numbers)}"
        seed = samples[0].integer_seed()
        request = EngineRequest(request_id, prompt, seed, temperature, max_new_tokens, num_top_logprobs)
        self._unsent.append(request)
        self._in_flight[request_id] = request, samples

    def _prompt_to_send(self, prompt: Prompt) -> Prompt:
        """Without the processor's tensors: the engine computes its own, and prompts are pickled for the group."""
        return replace(prompt, media={}, tower_outputs={})

    def collect(self, expecting: bool = False) -> dict[Request, list[Rollout]] | None:
        status = (self._unsent, bool(self._in_flight), expecting, self.world.stop.signal)
        self._unsent = []
        # Each of these has one entry per rank, so all ranks of the group take the same branch below.
        new_requests, is_busy, is_expecting, signals = zip(*self.tp_group.gather(status), strict=True)
        if any(signals):
            raise Abandoned
        if not any(is_busy):
            return {} if any(is_expecting) else None

        finished = {}
        for output in self._step([request for of_rank in new_requests for request in of_rank]):
            if output.request_id not in self._in_flight:
                continue  # another rank asked for it
            request = self._take_output(output)
            if all(sample.finish_reason for sample in self._samples[request]):
                finished[request] = [sample.rollout() for sample in self._samples.pop(request)]
        return finished

    def _take_output(self, output: EngineOutput) -> Request:
        """Gives an output to its samples, and returns the request that they belong to."""
        sent, samples = self._in_flight.pop(output.request_id)
        self._check_output(sent, output)
        for sample in samples:
            if sent.num_top_logprobs:
                self._draw_first_token(sample, sent, output)
            else:
                self._finish_sample(sample, output)
        return samples[0].request

    def _draw_first_token(self, sample: Sample, sent: EngineRequest, output: EngineOutput) -> None:
        """FIRE's second round: each sample draws its own first token, and the engine continues from there."""
        request = sample.request
        by_likelihood = sorted(output.top_logprobs.items(), key=lambda item: -item[1])
        token, logprob = self.sampler.draw_fire_token(dict(by_likelihood[: sent.num_top_logprobs]), sample.random)
        self.sampler.append([sample], [token], [logprob])
        if not sample.finish_reason:
            self._enqueue([sample], extended(sent.prompt, [token]), request.temperature, self.sampler.room(sample))

    def _finish_sample(self, sample: Sample, output: EngineOutput) -> None:
        limit = sample.request.limit
        ids = sample.ids + output.ids
        logprobs = sample.logprobs + output.logprobs
        # The engine misses a stop string that begins in FIRE's first token, which it got as part of the prompt.
        end = len(ids)
        for length in range(1, min(len(ids), self.sampler.stop_string_window + 1)):
            if self.sampler.finish_reason(ids[:length], limit):
                end = length
                break
        sample.ids = ids[:end]
        sample.logprobs = logprobs[:end]
        sample.finish_reason = self.sampler.finish_reason(sample.ids, limit) or "length"

    def _check_output(self, sent: EngineRequest, output: EngineOutput) -> None:
        trainer_ids, engine_ids = sent.prompt.ids, output.prompt_ids
        if trainer_ids != engine_ids:
            pairs = enumerate(itertools.zip_longest(trainer_ids, engine_ids))
            position = next(index for index, (ours, theirs) in pairs if ours != theirs)
            raise TrainingError(
                f"{self.name} made {len(engine_ids)} tokens of a prompt that has {len(trainer_ids)} for the trainer, "
                f"and they differ from token {position} on; use rollout.engine native. "
                f"The prompt: {sent.prompt.text!r:.200}"
            )
        if not np.isfinite(output.logprobs).all():
            raise TrainingError(f"{self.name}'s log-probs are not finite; if the model diverged, lower its rate")

    @staticmethod
    @abstractmethod
    def has_architecture(architecture: str) -> bool:
        """Whether the installed library implements a model class, such as LlamaForCausalLM."""

    @abstractmethod
    def _start(self, folder: str, memory_fraction: float) -> None:
        """Starts the engine with dummy weights. `memory_fraction` is a share of the device's total memory."""

    @abstractmethod
    def _wake(self, tag: MemoryTag) -> None:
        """Allocates the engine's weights or its KV cache again."""

    @abstractmethod
    def _load_weights(self, weights: Iterator[NamedTensor], check: bool) -> list[str]:
        """Also leaves the prefix and encoder caches empty. With `check`, returns the parameters that got no value."""

    @abstractmethod
    def _sleep(self) -> None:
        """Frees the engine's weights and its KV cache."""

    @abstractmethod
    def _step(self, requests: list[EngineRequest]) -> list[EngineOutput]:
        """Adds the whole group's new requests, runs briefly, and returns the whole group's finished outputs."""
