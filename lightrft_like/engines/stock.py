"""Sampling for models that cannot share a prompt: transformers keeps their cache or state, and we draw the tokens."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from lightrft_like.data.types import Rollout
from lightrft_like.engines.base import Request
from lightrft_like.engines.sampling import Sample, Sampler
from lightrft_like.models.actor import Actor
from lightrft_like.models.hooks import attribute_set
from lightrft_like.models.media import stock_inputs


def generate_stock(actor: Actor, sampler: Sampler, request: Request) -> list[Rollout]:
    """One group at a time, so that no row is padded: a recurrent layer would take padding into its state."""
    samples = [Sample(request, member) for member in range(len(request.seeds))]
    alone = actor.backbone.text_config.model_type == "rwkv"  # its cached step mixes up the rows of a batch
    for batch in [[sample] for sample in samples] if alone else [samples]:
        _generate(actor, sampler, batch)
    return [sample.rollout() for sample in samples]


def _generate(actor: Actor, sampler: Sampler, samples: list[Sample]) -> None:
    def choose(_: Tensor, logits: Tensor) -> Tensor:
        running = [row for row, sample in enumerate(samples) if not sample.finish_reason]
        if running:
            sampler.extend([samples[row] for row in running], logits[running, : actor.shape.vocabulary].float())
        forced = torch.full_like(logits, -torch.inf)
        forced[range(len(samples)), [sample.ids[-1] for sample in samples]] = 0
        return forced

    def finished(ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.tensor([sample.finish_reason is not None for sample in samples], device=ids.device)

    # Not `num_return_sequences`: that repeats each clip in place, so samples of a two-clip prompt hear the wrong ones.
    inputs = {
        name: torch.cat([value] * len(samples)) if isinstance(value, Tensor) else value * len(samples)
        for name, value in stock_inputs(
            samples[0].request.prompt, list(samples[0].request.begun), actor.backbone.device
        ).items()
    }
    settings = GenerationConfig(do_sample=False, max_new_tokens=sampler.config.max_new_tokens, use_cache=True)
    # `generate` fills every setting that is left open from the checkpoint's own, so those are put aside.
    with actor.backbone.stock() as model, attribute_set(model, "generation_config", GenerationConfig()):
        model.generate(
            **inputs,
            generation_config=settings,
            logits_processor=LogitsProcessorList([choose]),
            stopping_criteria=StoppingCriteriaList([finished]),
        )
