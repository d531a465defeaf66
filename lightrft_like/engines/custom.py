"""A user's own engine: the short interface `SimpleEngine`, and the checks on what such an engine returns."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from lightrft_like.config import RolloutConfig
from lightrft_like.data.encoding.splicing import extended
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.types import Rollout
from lightrft_like.engines.base import Engine, Request
from lightrft_like.engines.sampling import Sample, Sampler
from lightrft_like.engines.weight_sync import stream_weights
from lightrft_like.errors import UserError
from lightrft_like.strategies import Runner, Strategy

_ROUNDING = 1e-3  # how far above 0 a log-prob may be


@dataclass(frozen=True, eq=False)
class SampleRequest:
    """Asks a `SimpleEngine` for one sample."""

    prompt_ids: list[int]
    """After the chat template, with media placeholders expanded. In an episode, it includes the earlier turns."""
    media: dict[str, Any]
    """The processor's other outputs, such as `pixel_values`, for a batch of one. Empty for text."""
    seed: int
    """Draw from this seed alone, so that a resumed run gives the same samples."""
    temperature: float
    """0 is greedy."""
    top_k: int
    """0 keeps all tokens."""
    top_p: float
    max_new_tokens: int
    stop_token_ids: list[int]
    """The sample ends with the first of these, which belongs to it."""


@dataclass(frozen=True)
class Completion:
    """One sample of a `SimpleEngine`. Whatever follows a stop token, a stop string or the limit is cut off."""

    ids: Sequence[int]
    """The new tokens, without the prompt."""
    logprobs: Sequence[float]
    """One for each token: after the temperature, but before top-k and top-p."""


class SimpleEngine(Engine):
    """The base class for wrapping a sampler that has its own copy of the model. Write `load_weights` and `sample`.

    A subclass's constructor passes these three arguments on, and gets `rollout.engine_options` as keyword arguments.
    """

    supports_media = False
    """Set it if `sample` passes `SampleRequest.media` to the model. Otherwise prompts with media are refused."""
    logprob_gap_causes = (
        "- `load_weights` leaves some of the engine's weights as they were\n"
        "- `sample` reports log-probs before the temperature, or after top-k, top-p or a repetition penalty\n"
        "- its log-probs are shifted by one token against its ids\n"
        "- it quantises the weights or the KV cache; if that is meant, raise rollout.max_logprob_gap"
    )

    def __init__(self, config: RolloutConfig, pretrained: Pretrained, strategy: Strategy) -> None:
        self.name = type(self).__name__
        self.config = config
        self.pretrained = pretrained
        self.device = strategy.world.device
        self.dtype = strategy.dtype
        self._stop_rules = Sampler(config, pretrained)
        self._submitted: list[Request] = []
        if config.first_token_temperature:
            raise UserError(f"rollout.first_token_temperature: {self.name} is a SimpleEngine, which has no FIRE")

    @abstractmethod
    def load_weights(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        """Called before each rollout with all current weights, named as in the model's safetensors files.

        Adapters are merged in. Copy each tensor, and do not change it, since it may be the trainer's own.
        """

    @abstractmethod
    def sample(self, requests: list[SampleRequest]) -> Sequence[Completion]:
        """Returns one completion for each request, in the same order."""

    def sleep(self) -> None:
        """Optional. Called after each rollout, to free memory for training until the next `load_weights`."""

    @contextmanager
    def awake(self, model: Runner) -> Iterator[None]:
        self._submitted = []
        weights = stream_weights(model)
        with torch.no_grad():
            self.load_weights(weights)
        unread = next(weights, None)
        if unread is not None:
            raise _fault(self.name, f"`load_weights` must read all weights, and stopped before {unread[0]}")
        yield
        self.sleep()

    def submit(self, requests: Sequence[Request]) -> None:
        if not self.supports_media and any(request.prompt.media for request in requests):
            raise _fault(self.name, "a prompt has media, and the class does not set `supports_media = True`")
        self._submitted += requests

    def collect(self, expecting: bool = False) -> dict[Request, list[Rollout]] | None:
        if not self._submitted:
            return {} if expecting else None
        finished: dict[Request, list[Rollout]] = {request: [] for request in self._submitted}
        self._submitted = []
        samples = [Sample(request, member) for request in finished for member in range(len(request.seeds))]
        with torch.no_grad():
            completions = self.sample([self._sample_request(sample) for sample in samples])
        if not isinstance(completions, Sequence) or len(completions) != len(samples):
            raise _fault(self.name, f"`sample` must return a list of {len(samples)}, not {_described(completions)}")
        for sample, completion in zip(samples, completions, strict=True):
            finished[sample.request].append(self._rollout(sample, completion))
        return finished

    def _sample_request(self, sample: Sample) -> SampleRequest:
        request = sample.request
        prompt = extended(request.prompt, list(request.begun))
        return SampleRequest(
            prompt_ids=prompt.ids,
            media=prompt.media,
            seed=sample.integer_seed(),
            temperature=request.temperature,
            top_k=self.config.top_k,
            top_p=self.config.top_p,
            max_new_tokens=self._stop_rules.longest(request.limit),
            stop_token_ids=sorted(self.pretrained.eos_ids),
        )

    def _rollout(self, sample: Sample, completion: Completion) -> Rollout:
        if not isinstance(completion, Completion):
            raise _fault(self.name, f"`sample` must return Completions, not {_described(completion)}")
        ids, logprobs = _paired_lists(self.name, completion.ids, completion.logprobs)
        for token, logprob in zip(ids, logprobs, strict=True):
            _check_token(self.name, token, logprob, self.pretrained.vocabulary)
            self._stop_rules.append([sample], [token], [float(logprob)])
            if sample.finish_reason:
                return sample.rollout()
        raise _fault(
            self.name,
            f"a completion ends after {len(ids)} token(s), before its limit and without a stop token; "
            "keep the stop token in `ids`, or the model cannot learn to stop",
        )


class CheckedEngine(Engine):
    """Wraps a user's implementation of the full `Engine` interface, and checks what `collect` returns."""

    def __init__(self, engine: Engine, config: RolloutConfig, pretrained: Pretrained) -> None:
        self.engine = engine
        self.name = type(engine).__name__
        self.interruptible = engine.interruptible
        self.logprob_gap_causes = f"- a fault in {self.name}\n{engine.logprob_gap_causes}"
        self._vocabulary = pretrained.vocabulary
        self._stop_rules = Sampler(config, pretrained)
        self._unfinished: set[Request] = set()

    def start(self) -> None:
        self.engine.start()

    def close(self) -> None:
        self.engine.close()

    def awake(self, model: Runner) -> AbstractContextManager[None]:
        self._unfinished.clear()
        context = self.engine.awake(model)
        if not isinstance(context, AbstractContextManager):
            raise _fault(self.name, f"`awake` must return a context manager, not {_described(context)}")
        return context

    def submit(self, requests: Sequence[Request]) -> None:
        self._unfinished.update(requests)
        self.engine.submit(requests)

    def collect(self, expecting: bool = False) -> dict[Request, list[Rollout]] | None:
        finished = self.engine.collect(expecting)
        if finished is None:
            if self._unfinished or expecting:
                raise _fault(self.name, "`collect` returned None, though requests are unfinished or expected")
            return None
        if not isinstance(finished, dict) or not finished.keys() <= self._unfinished:
            raise _fault(self.name, "`collect` must return a dict whose keys are submitted requests, each only once")
        self._unfinished.difference_update(finished)
        for request, rollouts in finished.items():
            count = len(request.seeds)
            if not isinstance(rollouts, list) or len(rollouts) != count:
                raise _fault(self.name, f"a request needs a list of {count} Rollouts, not {_described(rollouts)}")
            for rollout in rollouts:
                self._check_rollout(request, rollout)
        return finished

    def _check_rollout(self, request: Request, rollout: Rollout) -> None:
        if not isinstance(rollout, Rollout) or not isinstance(rollout.ids, list):
            raise _fault(self.name, "make each sample with `Rollout.sampled`, from lists of ids and log-probs")
        ids, logprobs = _paired_lists(self.name, rollout.ids, rollout.sampler_logprobs)
        for token, logprob in zip(ids, logprobs, strict=True):
            _check_token(self.name, token, logprob, self._vocabulary)
        limit = self._stop_rules.longest(request.limit)
        if not 0 < len(ids) <= limit:
            raise _fault(self.name, f"a sample has {len(ids)} tokens, and must have from 1 to {limit}")
        if rollout.finish_reason not in ("stop", "length"):
            raise _fault(self.name, f"a finish_reason is 'stop' or 'length', not {rollout.finish_reason!r}")


def _paired_lists(engine: str, ids: Any, logprobs: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    """Accepts tensors and arrays too."""
    ids, logprobs = (values.tolist() if hasattr(values, "tolist") else values for values in (ids, logprobs))
    if not (isinstance(ids, Sequence) and isinstance(logprobs, Sequence) and len(ids) == len(logprobs)):
        raise _fault(
            engine,
            f"a sample needs one log-prob for each token; its ids are {_described(ids)} "
            f"and its log-probs {_described(logprobs)}",
        )
    return ids, logprobs


def _check_token(engine: str, token: Any, logprob: Any, vocabulary: int) -> None:
    if not (isinstance(token, Integral) and 0 <= int(token) < vocabulary):
        raise _fault(engine, f"{token!r:.60} is not one of the tokenizer's ids, which go from 0 to {vocabulary - 1}")
    if not (isinstance(logprob, Real) and -math.inf < float(logprob) <= _ROUNDING):
        raise _fault(engine, f"{logprob!r:.60} is not a log-prob, which is a finite number of at most 0")


def _described(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"a {type(value).__name__}"


def _fault(engine: str, problem: str) -> UserError:
    return UserError(f"rollout.engine: {engine}: {problem}")
