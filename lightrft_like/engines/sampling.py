"""Drawing tokens, and deciding when a response has ended."""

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
        """Add a token to each sample, from its row of fp32 `logits`.

        The log-prob is over the whole vocabulary even under top-k and top-p, like the trainer's, so their ratio is 1.
        """
        temperatures = logits.new_tensor([sample.request.temperature for sample in samples])[:, None]
        logprobs = (logits / torch.where(temperatures > 0, temperatures, 1.0)).log_softmax(-1)
        if all(sample.request.temperature == 0 for sample in samples):
            tokens = logprobs.argmax(-1, keepdim=True)
        else:
            tokens = self._draw(logprobs.exp(), [sample.random.random() for sample in samples])
            if any(sample.request.temperature == 0 for sample in samples):
                tokens = torch.where(temperatures > 0, tokens, logprobs.argmax(-1, keepdim=True))
        chosen = logprobs.gather(1, tokens)[:, 0].tolist()
        if not np.isfinite(chosen).all():
            raise TrainingError("the model's logits are not finite; it has diverged, so lower optim.learning_rate")
        for sample, token, logprob, row in zip(samples, tokens[:, 0].tolist(), chosen, logits, strict=True):
            if sample.request.hot_start and not sample.ids:
                values, ids = row.topk(min(self.config.first_token_top_k, len(row)))
                token, logprob = self.draw_hot(dict(zip(ids.tolist(), values.tolist(), strict=True)), sample.random)
            sample.ids.append(token)
            sample.logprobs.append(logprob)
            sample.finish_reason = self.finish_reason(sample.ids, sample.request.limit)

    def draw_hot(self, logits: dict[int, float], random: np.random.Generator) -> tuple[int, float]:
        """FIRE's first token, from the likeliest ones. It is never a placeholder, since it may join a prompt."""
        ids = sorted(logits.keys() - self.pretrained.placeholder_ids)
        hot = torch.tensor([logits[token] for token in ids], dtype=torch.float64) / (
            self.config.first_token_temperature or 1
        )
        logprobs = hot.log_softmax(0)
        index = random.choice(len(ids), p=logprobs.exp().numpy())
        return ids[index], logprobs[index].item()

    def _draw(self, probabilities: Tensor, uniforms: list[float]) -> Tensor:
        """By the inverse CDF: one random number per token, and some 20 times faster than `torch.multinomial`."""
        ids, top_k, top_p = None, self.config.top_k, self.config.top_p
        if top_k or top_p < 1:
            probabilities, ids = probabilities.topk(min(top_k or probabilities.shape[1], probabilities.shape[1]))
            above = probabilities.cumsum(-1) - probabilities
            if top_p < 1:
                probabilities = probabilities * (above < top_p * probabilities.sum(-1, keepdim=True))
        cumulative = probabilities.cumsum(-1, dtype=torch.float64)  # in fp32, rare tokens would add nothing
        points = cumulative.new_tensor(uniforms)[:, None] * cumulative[:, -1:]
        index = torch.searchsorted(cumulative, points, right=True).clamp_(max=cumulative.shape[1] - 1)
        return index if ids is None else ids.gather(1, index)

    def finish_reason(self, ids: list[int], limit: int | None) -> str | None:
        if ids[-1] in self.pretrained.eos_ids:
            return "stop"
        if self.config.stop:
            tail = self.pretrained.tokenizer.decode(ids[-self.tail :], clean_up_tokenization_spaces=False)
            if any(stop in tail for stop in self.config.stop):
                return "stop"
        return "length" if len(ids) >= (limit or self.config.max_new_tokens) else None
