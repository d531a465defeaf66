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

_BLOCK = 128  # token ids per block, in the two-level search of `_choose_tokens`


@dataclass(eq=False)
class Sample:
    """A response that is still being generated."""

    request: Request
    member: int  # its index in the request's group
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str | None = None

    def __post_init__(self) -> None:
        self.random = np.random.default_rng(self.request.seeds[self.member])

    def integer_seed(self) -> int:
        """For an engine that has its own random generator. Each call gives the next of this sample's seeds."""
        return int(self.random.integers(2**62))

    def rollout(self) -> Rollout:
        assert self.finish_reason is not None
        return Rollout.sampled(self.ids, self.logprobs, self.finish_reason)


class Sampler:
    """Draws tokens from logits, and holds the rules for ending a response, which all engines share."""

    def __init__(self, config: RolloutConfig, pretrained: Pretrained) -> None:
        self.config = config
        self.pretrained = pretrained
        # A token has at least one byte, so a stop string that has just ended lies within this many last tokens.
        self.stop_string_window = max((len(stop.encode()) for stop in config.stop), default=0) + 1

    def extend(self, samples: Sequence[Sample], logits: Tensor) -> None:
        """Draws one token for each sample and appends it. `logits` is [samples, vocabulary], in fp32."""
        temperatures = logits.new_tensor([[sample.request.temperature] for sample in samples])
        uniforms = logits.new_tensor([[sample.random.random()] for sample in samples], dtype=torch.float64)
        drawn_tokens, drawn_logprobs = self.draw(logits, temperatures, uniforms)
        tokens = drawn_tokens[:, 0].tolist()
        logprobs = drawn_logprobs[:, 0].tolist()
        for row, sample in enumerate(samples):
            is_fire_token = sample.request.hot_start and not sample.ids
            if is_fire_token and math.isfinite(logprobs[row]):  # `append` reports logits that are not finite
                values, ids = logits[row].topk(min(self.config.first_token_top_k, logits.shape[1]))
                top_logits = dict(zip(ids.tolist(), values.tolist(), strict=True))
                tokens[row], logprobs[row] = self.draw_fire_token(top_logits, sample.random)
        self.append(samples, tokens, logprobs)

    def append(self, samples: Sequence[Sample], tokens: Sequence[float], logprobs: Sequence[float]) -> None:
        """Appends one token to each sample that has not ended, and notes whether that ends it."""
        for sample, token, logprob in zip(samples, tokens, logprobs, strict=True):
            if sample.finish_reason:
                continue
            if not math.isfinite(logprob):
                raise TrainingError("the model's logits are not finite; it has diverged, so lower optim.learning_rate")
            sample.ids.append(int(token))
            sample.logprobs.append(logprob)
            sample.finish_reason = self.finish_reason(sample.ids, sample.request.limit)

    def longest(self, limit: int | None) -> int:
        """The most new tokens for a request with this `limit`."""
        return min(limit or self.config.max_new_tokens, self.config.max_new_tokens)

    def room(self, sample: Sample) -> int:
        """How many more tokens the sample may get."""
        return self.longest(sample.request.limit) - len(sample.ids)

    def draw(self, logits: Tensor, temperatures: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """Returns token ids and their log-probs, without a host sync, so that it can be part of a CUDA graph.

        `logits` is [rows, vocabulary]. `temperatures`, the random numbers `uniforms` and both results are [rows, 1].
        The log-prob is over the whole vocabulary even under top-k and top-p, like the trainer's, so their ratio is 1.
        """
        is_sampled = temperatures > 0  # the other rows are greedy
        probabilities = (logits / torch.where(is_sampled, temperatures, 1.0)).softmax(-1)
        if self.config.truncates:
            weights, ids = self._top_k_top_p(probabilities)
            tokens = ids.gather(1, _choose_tokens(weights, uniforms, is_sampled))
        else:
            tokens = _choose_tokens(probabilities, uniforms, is_sampled)
        return tokens, probabilities.gather(1, tokens).log()

    def _top_k_top_p(self, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """The top k probabilities and their ids, [rows, k] each. Those beyond top-p are set to 0."""
        vocabulary = probabilities.shape[1]
        weights, ids = probabilities.topk(min(self.config.top_k or vocabulary, vocabulary))
        if self.config.top_p < 1:
            mass_before = weights.cumsum(-1) - weights
            weights = weights * (mass_before < self.config.top_p * weights.sum(-1, keepdim=True))
        return weights, ids

    def draw_fire_token(self, top_logits: dict[int, float], random: np.random.Generator) -> tuple[int, float]:
        """FIRE's first token and its log-prob, drawn from the likeliest tokens at `first_token_temperature`.

        It is never a media placeholder, since vLLM and SGLang get this token back as part of a prompt.
        """
        ids = sorted(top_logits.keys() - self.pretrained.placeholder_ids)
        logits = torch.tensor([top_logits[token] for token in ids], dtype=torch.float64)
        logprobs = (logits / (self.config.first_token_temperature or 1)).log_softmax(0)
        index = random.choice(len(ids), p=logprobs.exp().numpy())
        return ids[index], logprobs[index].item()

    def finish_reason(self, ids: list[int], limit: int | None) -> str | None:
        """Why a response ends with its last token, "stop" or "length", or None if it goes on."""
        if ids[-1] in self.pretrained.eos_ids:
            return "stop"
        if self.config.stop:
            last_ids = ids[-self.stop_string_window :]
            last_text = self.pretrained.tokenizer.decode(last_ids, clean_up_tokenization_spaces=False)
            if any(stop in last_text for stop in self.config.stop):
                return "stop"
        return "length" if len(ids) >= self.longest(limit) else None


def _choose_tokens(weights: Tensor, uniforms: Tensor, is_sampled: Tensor) -> Tensor:
    """One column of `weights` for each row, as [rows, 1]: by the inverse CDF where `is_sampled`, else the argmax.

    The cumulative sum has to be in fp64, since in fp32 rare tokens would add nothing to it. To keep that cheap, the
    search first finds a block of columns, and then the column within that block.
    """

    def search(masses: Tensor, maxima: Tensor, quantile: Tensor) -> tuple[Tensor, Tensor]:
        """The entry in which the CDF of `masses` passes `quantile`, and how far into that entry, from 0 to 1."""
        cumulative = masses.cumsum(1, dtype=torch.float64)
        target = quantile * cumulative[:, -1:]
        index = torch.searchsorted(cumulative, target, right=True).clamp_(max=cumulative.shape[1] - 1)
        fraction = 1 - (cumulative.gather(1, index) - target) / masses.gather(1, index)
        # The fraction stays below 1, or the next search could end on an entry without mass.
        return torch.where(is_sampled, index, maxima.argmax(1, keepdim=True)), fraction.clamp_(0, 1 - 2**-50)

    columns = weights.shape[1]
    padding = -columns % _BLOCK
    if padding:
        weights = torch.nn.functional.pad(weights, (0, padding))
    blocks = weights.unflatten(1, (-1, _BLOCK))  # [rows, blocks, _BLOCK]
    block_index, quantile_in_block = search(blocks.sum(2), blocks.amax(2), uniforms)
    block = blocks.gather(1, block_index[:, :, None].expand(-1, 1, _BLOCK))[:, 0]  # [rows, _BLOCK]
    index_in_block, _ = search(block, block, quantile_in_block)
    return (block_index * _BLOCK + index_in_block).clamp_(max=columns - 1)
