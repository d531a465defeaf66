"""Drawing tokens, and deciding when a response has ended."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from lightrft_like.config import RolloutConfig
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.types import Rollout
from lightrft_like.engines.base import Request
from lightrft_like.errors import TrainingError

_BLOCK = 128  # ids


@dataclass(eq=False)
class Sample:
    """A response in the making."""

    request: Request
    member: int  # its index in the request
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str | None = None

    def __post_init__(self) -> None:
        self.random = np.random.default_rng(self.request.seeds[self.member])

    def rollout(self) -> Rollout:
        assert self.finish_reason is not None
        return Rollout.sampled(self.ids, self.logprobs, self.finish_reason)


class Sampler:
    def __init__(self, config: RolloutConfig, pretrained: Pretrained) -> None:
        self.config, self.pretrained = config, pretrained
        # A token is at least a byte, so a stop string that just ended lies within this many.
        self.tail = max((len(stop.encode()) for stop in config.stop), default=0) + 1

    def extend(self, samples: Sequence[Sample], logits: Tensor) -> None:
        """Add a token to each sample, from its row of fp32 `logits`."""
        temperatures = logits.new_tensor([[sample.request.temperature] for sample in samples])
        uniforms = logits.new_tensor([[sample.random.random()] for sample in samples], dtype=torch.float64)
        tokens, logprobs = (part[:, 0].tolist() for part in self.draw(logits, temperatures, uniforms))
        for row, sample in enumerate(samples):
            if sample.request.hot_start and not sample.ids and math.isfinite(logprobs[row]):
                values, ids = logits[row].topk(min(self.config.first_token_top_k, logits.shape[1]))
                likeliest = dict(zip(ids.tolist(), values.tolist(), strict=True))
                tokens[row], logprobs[row] = self.draw_hot(likeliest, sample.random)
        self.append(samples, tokens, logprobs)

    def append(self, samples: Sequence[Sample], tokens: Sequence[float], logprobs: Sequence[float]) -> None:
        """Samples that have ended take nothing."""
        for sample, token, logprob in zip(samples, tokens, logprobs, strict=True):
            if sample.finish_reason:
                continue
            if not math.isfinite(logprob):
                raise TrainingError("the model's logits are not finite; it has diverged, so lower optim.learning_rate")
            sample.ids.append(int(token))
            sample.logprobs.append(logprob)
            sample.finish_reason = self.finish_reason(sample.ids, sample.request.limit)

    def longest(self, limit: int | None) -> int:
        return min(limit or self.config.max_new_tokens, self.config.max_new_tokens)

    def room(self, sample: Sample) -> int:
        return self.longest(sample.request.limit) - len(sample.ids)

    def draw(self, logits: Tensor, temperatures: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """Ids and their log-probs, [rows, 1] like `temperatures` and `uniforms`. The host waits for nothing here.

        The log-prob is over the whole vocabulary even under top-k and top-p, like the trainer's, so their ratio is 1.
        """
        sampled, top_k, top_p = temperatures > 0, self.config.top_k, self.config.top_p
        probabilities = weights = (logits / torch.where(sampled, temperatures, 1.0)).softmax(-1)
        if self.config.truncates:
            weights, ids = probabilities.topk(min(top_k or logits.shape[1], logits.shape[1]))
            if top_p < 1:
                weights = weights * (weights.cumsum(-1) - weights < top_p * weights.sum(-1, keepdim=True))
        tokens = _choose(weights, uniforms, sampled)
        tokens = ids.gather(1, tokens) if self.config.truncates else tokens
        return tokens, probabilities.gather(1, tokens).log()

    def draw_hot(self, logits: dict[int, float], random: np.random.Generator) -> tuple[int, float]:
        """FIRE's first token, from the likeliest ones. It is never a placeholder, since it may join a prompt."""
        ids = sorted(logits.keys() - self.pretrained.placeholder_ids)
        hot = torch.tensor([logits[token] for token in ids], dtype=torch.float64) / (
            self.config.first_token_temperature or 1
        )
        logprobs = hot.log_softmax(0)
        index = random.choice(len(ids), p=logprobs.exp().numpy())
        return ids[index], logprobs[index].item()

    def finish_reason(self, ids: list[int], limit: int | None) -> str | None:
        if ids[-1] in self.pretrained.eos_ids:
            return "stop"
        if self.config.stop:
            tail = self.pretrained.tokenizer.decode(ids[-self.tail :], clean_up_tokenization_spaces=False)
            if any(stop in tail for stop in self.config.stop):
                return "stop"
        return "length" if len(ids) >= self.longest(limit) else None


def _choose(weights: Tensor, uniforms: Tensor, sampled: Tensor) -> Tensor:
    """A column per row: by the inverse CDF where `sampled`, and elsewhere the heaviest.

    A block is found first, so that only a few hundred sums need fp64. In fp32, rare tokens would add nothing.
    """
    columns, spare = weights.shape[1], -weights.shape[1] % _BLOCK
    blocks = (torch.nn.functional.pad(weights, (0, spare)) if spare else weights).unflatten(1, (-1, _BLOCK))

    def find(masses: Tensor, peaks: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        """Where `share` of the mass is passed, and how far into that entry."""
        sums = masses.cumsum(1, dtype=torch.float64)
        point = share * sums[:, -1:]
        index = torch.searchsorted(sums, point, right=True).clamp_(max=sums.shape[1] - 1)
        into = 1 - (sums.gather(1, index) - point) / masses.gather(1, index)
        return torch.where(sampled, index, peaks.argmax(1, keepdim=True)), into.clamp_(0, 1 - 2**-50)

    block, share = find(blocks.sum(2), blocks.amax(2), uniforms)
    inner = blocks.gather(1, block[:, :, None].expand(-1, 1, _BLOCK))[:, 0]
    return (block * _BLOCK + find(inner, inner, share)[0]).clamp_(max=columns - 1)
