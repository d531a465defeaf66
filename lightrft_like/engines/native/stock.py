"""Sampling for models that cannot share a prompt: transformers keeps their cache or state, and we draw the tokens."""

from collections import deque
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
from lightrft_like.models.seq2seq import Seq2SeqBackbone


def generate_stock(actor: Actor, sampler: Sampler, request: Request) -> list[Rollout]:
    """One group at a time, so that no row is padded: a recurrent layer would take padding into its state."""
    samples = [Sample(request, member) for member in range(len(request.seeds))]
    alone = actor.backbone.text_config.model_type == "rwkv"  # its cached step mixes up the rows of a batch
    for batch in [[sample] for sample in samples] if alone else [samples]:
        _generate(actor, sampler, batch)
    return [sample.rollout() for sample in samples]


def _generate(actor: Actor, sampler: Sampler, samples: list[Sample]) -> None:
    states: deque[Tensor] = deque(maxlen=1)  # what last reached the output layer

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        running = [row for row, sample in enumerate(samples) if not sample.finish_reason]
        if running:
            own = logits[running, : actor.shape.vocabulary].float()
            sampler.extend([samples[row] for row in running], actor.guided(own, states[0][running, -1]))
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
    with (
        actor.backbone.stock() as model,
        attribute_set(model, "generation_config", GenerationConfig()),
        model.get_output_embeddings().register_forward_pre_hook(lambda _, given: states.append(given[0])),
    ):
        model.generate(
            **inputs,
            generation_config=settings,
            logits_processor=LogitsProcessorList([choose]),
            stopping_criteria=StoppingCriteriaList([finished]),
        )


def generate_seq2seq(actor: Actor, sampler: Sampler, requests: list[Request]) -> dict[Request, list[Rollout]]:
    """Several groups at once, since padding does no harm in an encoder."""
    backbone = actor.backbone
    assert isinstance(backbone, Seq2SeqBackbone)
    samples = {request: [Sample(request, member) for member in range(len(request.seeds))] for request in requests}
    running, cache = [sample for own in samples.values() for sample in own], None
    encoded = backbone.encode([request.prompt for request in requests], [len(request.seeds) for request in requests])
    while running:
        ids = torch.tensor([sample.ids[-1:] or [backbone.start] for sample in running], device=backbone.device)
        states, output = backbone.before_head(
            encoded | {"decoder_input_ids": ids, "past_key_values": cache, "use_cache": True}
        )
        sampler.extend(running, actor.logits(states))
        cache, rows = output.past_key_values, [row for row, sample in enumerate(running) if not sample.finish_reason]
        if 0 < len(rows) < len(running):
            cache.batch_select_indices(index := torch.tensor(rows, device=backbone.device))
            encoded = backbone.encoded(encoded["encoder_outputs"][0][index], encoded["attention_mask"][index])
        running = [running[row] for row in rows]
    return {request: [sample.rollout() for sample in own] for request, own in samples.items()}
