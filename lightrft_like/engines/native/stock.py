"""Sampling for models without shared-prompt attention. transformers keeps their KV cache, and we draw the tokens."""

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
    if actor.backbone.text_config.model_type == "rwkv":  # its cached step mixes up the rows of a batch
        for sample in samples:
            _generate(actor, sampler, [sample])
    else:
        _generate(actor, sampler, samples)
    return [sample.rollout() for sample in samples]


def _generate(actor: Actor, sampler: Sampler, samples: list[Sample]) -> None:
    """Runs `generate` greedily, with a logits processor that draws each token and leaves only that one possible."""
    states: deque[Tensor] = deque(maxlen=1)  # the output layer's latest input, [samples, tokens, hidden]

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        running = [row for row, sample in enumerate(samples) if not sample.finish_reason]
        if running:
            running_logits = logits[running, : actor.shape.vocabulary].float()
            guided = actor.apply_guidance(running_logits, states[0][running, -1])
            sampler.extend([samples[row] for row in running], guided)
        forced = torch.full_like(logits, -torch.inf)
        forced[range(len(samples)), [sample.ids[-1] for sample in samples]] = 0
        return forced

    def finished(ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.tensor([sample.finish_reason is not None for sample in samples], device=ids.device)

    request = samples[0].request
    one_sample = stock_inputs(request.prompt, list(request.begun), actor.backbone.device)
    # `num_return_sequences` would repeat each audio clip in place, so a prompt with two clips would get the wrong ones.
    inputs = {
        name: torch.cat([value] * len(samples)) if isinstance(value, Tensor) else value * len(samples)
        for name, value in one_sample.items()
    }
    settings = GenerationConfig(do_sample=False, max_new_tokens=sampler.config.max_new_tokens, use_cache=True)
    # `generate` fills every setting that is left open from the checkpoint's own, so those are put aside.
    with (
        actor.backbone.stock() as model,
        attribute_set(model, "generation_config", GenerationConfig()),
        model.get_output_embeddings().register_forward_pre_hook(lambda _, args: states.append(args[0])),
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
    groups = {request: [Sample(request, member) for member in range(len(request.seeds))] for request in requests}
    running = [sample for group in groups.values() for sample in group]
    encoded = backbone.encode([request.prompt for request in requests], [len(request.seeds) for request in requests])
    cache = None
    while running:
        ids = torch.tensor([sample.ids[-1:] or [backbone.start_id] for sample in running], device=backbone.device)
        inputs = encoded | {"decoder_input_ids": ids, "past_key_values": cache, "use_cache": True}
        states, output = backbone.run_until_head(inputs)
        sampler.extend(running, actor.logits(states))
        cache = output.past_key_values
        unfinished = [row for row, sample in enumerate(running) if not sample.finish_reason]
        if 0 < len(unfinished) < len(running):
            rows = torch.tensor(unfinished, device=backbone.device)
            cache.batch_select_indices(rows)
            encoder_states = encoded["encoder_outputs"].last_hidden_state
            encoded = backbone.cross_attention_inputs(encoder_states[rows], encoded["attention_mask"][rows])
        running = [running[row] for row in unfinished]
    return {request: [sample.rollout() for sample in group] for request, group in groups.items()}
