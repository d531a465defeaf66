"""ILQL's actor: a language model with a V head and two Q heads, which guide its decoding."""

import copy
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.utils import cached_file

from lightrft_like.models.actor import Actor
from lightrft_like.models.batching import MicroBatch
from lightrft_like.models.head import HeadShape, token_logprobs
from lightrft_like.models.lora import head_operands

HEADS_FILE = "ilql_heads.safetensors"


def make_heads(model: Any, vocabulary: int) -> nn.ModuleDict:
    width = model.get_output_embeddings().in_features

    def head(outputs: int) -> nn.Sequential:
        return nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, outputs))

    return nn.ModuleDict({"value": head(1), "q": nn.ModuleList([head(vocabulary), head(vocabulary)])})


def _at(head: Any, features: Tensor, actions: Tensor) -> Tensor:
    """One output of the head for each token, without the [tokens, vocabulary] of all."""
    return (features.float() * head[2].weight[actions].float()).sum(1) + head[2].bias[actions].float()


class GuidedActor(Actor):
    def __init__(self, actor: Actor, guidance: float, learns: bool = True) -> None:
        super().__init__(actor.backbone, actor.shape)
        heads: Any = make_heads(actor.backbone.model, actor.shape.vocabulary)
        self.value, self.q, self.guidance = heads["value"], heads["q"], guidance
        self.target: Any = copy.deepcopy(self.q).requires_grad_(False) if learns else None

    def forward(self, batch: MicroBatch) -> tuple[Tensor, ...]:  # type: ignore[override]
        """For each trained token: its log-prob, V, the lower target Q, and of each head Q and its cross-entropy."""
        found, output = self.backbone(batch), self.backbone.model.get_output_embeddings()
        states, actions, plain = found.states, found.targets, HeadShape(self.shape.vocabulary)
        logprobs = token_logprobs(*head_operands(output, states), actions, self.shape, 1.0)[0]
        features = [head[:2](states) for head in self.q]
        qs = [_at(head, own, actions) for head, own in zip(self.q, features, strict=True)]
        surprises = [
            -token_logprobs(own, head[2].weight, head[2].bias, actions, plain, 1.0)[0]
            for head, own in zip(self.q, features, strict=True)
        ]
        with torch.no_grad():
            target = torch.minimum(*(_at(head, head[:2](states), actions) for head in self.target))
        values = _at(self.value, self.value[:2](states), torch.zeros_like(actions))
        return tuple(map(found.whole, (logprobs, values, target, torch.stack(qs, 1), torch.stack(surprises, 1))))

    def guided(self, logits: Tensor, states: Tensor) -> Tensor:
        """V is the same for all tokens, so subtracting it would change no probability."""
        return logits + self.guidance * torch.minimum(*(head(states) for head in self.q)).float()


def with_heads(actor: Actor, path: str, guidance: float | None, learns: bool) -> Actor:
    """With the heads that `ilql` has left in `path`. If there are none, a model that `learns` gets new ones."""
    if (file := cached_file(path, HEADS_FILE, _raise_exceptions_for_missing_entries=False)) is None:
        return GuidedActor(actor, guidance or 0.0) if learns else actor
    with safe_open(file, "pt") as stored:
        guided = GuidedActor(actor, float(stored.metadata()["guidance"]) if guidance is None else guidance, learns)
        for name in stored.keys():  # noqa: SIM118 - it is no mapping
            guided.get_parameter(name).data.copy_(stored.get_tensor(name))
    if learns:
        guided.target.load_state_dict(guided.q.state_dict())
    return guided
