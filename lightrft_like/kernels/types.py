"""The arguments that all implementations of an operation share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

KeyValuePair = tuple[Tensor, Tensor]  # one layer's keys and values


class Operation(torch.autograd.Function):
    """An autograd function that skips autograd's overhead while gradients are off, as in every decode step."""

    @staticmethod
    def compute(*arguments: Any, **options: Any) -> Tensor:
        """The forward pass, without saving anything."""
        raise NotImplementedError

    @classmethod
    def run(cls, *arguments: Any) -> Tensor:
        if torch.is_grad_enabled():
            return cls.apply(*arguments)
        return cls.compute(*arguments)


@dataclass(frozen=True)
class HeadShape:
    """logits = softcap * tanh(scale * (states @ weight.T + bias) / softcap), for the first `vocabulary` ids."""

    vocabulary: int  # output rows beyond the tokenizer are padding: never sampled, never normalised over
    scale: float = 1.0
    softcap: float | None = None

    def logits(self, projected: Tensor, temperature: float) -> Tensor:
        """The output layer's result [tokens, ids] as fp32 logits at a temperature. May return `projected` itself."""
        logits = projected.float()
        if self.softcap:
            return (logits * (self.scale / self.softcap)).tanh_().mul_(self.softcap / temperature)
        return logits if self.scale == temperature else logits * (self.scale / temperature)


@dataclass(frozen=True)
class MaskRule:
    """An attention mask as a function of positions. Models get it in place of a [tokens, tokens] tensor."""

    function: Callable[..., Tensor]  # transformers' signature: (batch, head, query position, key position) -> bool
    is_causal: bool  # nothing but causal: no window, no chunks, no bidirectional part

    def allows(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Whether each query position may see each key position. The two tensors broadcast."""
        zero = queries.new_zeros(())
        return self.function(zero, zero, queries, keys)

    def __getitem__(self, slices: tuple[slice, ...]) -> "MaskRule":
        """Gemma 4 slices its mask. Without transformers' own KV cache, the slices cover the whole mask."""
        if any(part.start or part.stop is not None for part in slices):
            raise TypeError("the model cuts its attention mask")
        return self


@dataclass(frozen=True)
class AttentionCall:
    """What one layer passes to its attention function."""

    module: nn.Module
    query: Tensor  # [1, heads, tokens, dim]
    key: Tensor  # [1, key heads, tokens, dim]
    value: Tensor  # [1, key heads, tokens, value dim]
    rule: MaskRule
    scale: float
    softcap: float | None
    sinks: Tensor | None  # [heads]: a learned logit that takes probability and has no value

    @property
    def is_plain_causal(self) -> bool:
        """Whether it is causal attention and no more, which is all that fused kernels compute."""
        return self.rule.is_causal and not self.softcap and self.sinks is None and self.key.shape == self.value.shape


@dataclass(frozen=True)
class DecodeShape:
    """The tensor sizes of a decode step. A CUDA graph can be replayed while they stay the same."""

    sequences: int
    prompts: int  # slots of the prompts' KV cache that are read
    group_size: int  # the most samples of one prompt
    prompt_tokens: int  # of the longest prompt
    response_tokens: int  # of the longest response, with the new tokens


@dataclass(frozen=True)
class DecodeBatch:
    """Where the sequences of a decode step lie in the KV cache. Sequence i has slot i of the responses' cache."""

    shape: DecodeShape
    response_lengths: Tensor  # [sequences]: cached tokens, without the new one
    prompt_lengths: Tensor  # [sequences]
    prompt_slots: Tensor  # [sequences]
    indices_in_group: Tensor  # [sequences]: which sample of its prompt each one is
    sequences_by_group: Tensor  # [prompts * group size]: the sequence with each prompt slot and index in the group
