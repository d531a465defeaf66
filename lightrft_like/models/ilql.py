"""ILQL's actor: a language model with a V head and two Q heads, which guide its decoding."""

import copy
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from lightrft_like.kernels.types import HeadShape
from lightrft_like.models.actor import Actor
from lightrft_like.models.batching import MicroBatch
from lightrft_like.models.head import token_logprobs
from lightrft_like.models.lora import head_operands
from lightrft_like.transformers_internals import optional_file

HEADS_FILE = "ilql_heads.safetensors"


def make_heads(model: Any, vocabulary: int) -> nn.ModuleDict:
    width = model.get_output_embeddings().in_features

    def head(outputs: int) -> nn.Sequential:
        return nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, outputs))

    return nn.ModuleDict({"value": head(1), "q": nn.ModuleList([head(vocabulary), head(vocabulary)])})


def _features(head: Any, states: Tensor) -> Tensor:
    """A head without its last layer: [tokens, hidden] -> [tokens, 2 * hidden]."""
    return head[:2](states)


def _output_at(head: Any, features: Tensor, actions: Tensor) -> Tensor:
    """The head's output for each token's action, [tokens], without computing all [tokens, vocabulary] outputs."""
    last = head[2]
    return (features.float() * last.weight[actions].float()).sum(1) + last.bias[actions].float()


class GuidedActor(Actor):
    def __init__(self, actor: Actor, guidance: float, learns: bool = True) -> None:
        """`guidance` is the weight of Q in the logits. Only a model that `learns` has target networks."""
        super().__init__(actor.backbone, actor.shape)
        heads: Any = make_heads(actor.backbone.model, actor.shape.vocabulary)
        self.value = heads["value"]
        self.q = heads["q"]
        self.guidance = guidance
        self.target: Any = copy.deepcopy(self.q).requires_grad_(False) if learns else None

    def forward(self, batch: MicroBatch) -> tuple[Tensor, ...]:  # type: ignore[override]
        """Returns five tensors.

        The log-prob, V and the lower target Q are each [trained tokens]. Q, and the cross-entropy of the Q values taken
        as logits (the CQL term), are each [trained tokens, 2], with a column per Q head.
        """
        output = self.backbone(batch)
        states, actions = output.states, output.targets
        operands = head_operands(self.backbone.model.get_output_embeddings(), states)
        logprobs, _ = token_logprobs(*operands, actions, self.shape, 1.0)
        features = [_features(head, states) for head in self.q]
        q_heads = list(zip(self.q, features, strict=True))
        qs = [_output_at(head, hidden, actions) for head, hidden in q_heads]
        unscaled = HeadShape(self.shape.vocabulary)
        cross_entropies = [
            -token_logprobs(hidden, head[2].weight, head[2].bias, actions, unscaled, 1.0)[0] for head, hidden in q_heads
        ]
        with torch.no_grad():
            target_q = torch.minimum(*(_output_at(head, _features(head, states), actions) for head in self.target))
        values = _output_at(self.value, _features(self.value, states), torch.zeros_like(actions))
        results = logprobs, values, target_q, torch.stack(qs, 1), torch.stack(cross_entropies, 1)
        return tuple(output.gather(result) for result in results)

    def apply_guidance(self, logits: Tensor, states: Tensor) -> Tensor:
        """ILQL adds Q - V. V is the same for all tokens, so subtracting it would change no probability."""
        return logits + self.guidance * torch.minimum(*(head(states) for head in self.q)).float()


def with_heads(actor: Actor, path: str, guidance: float | None, learns: bool) -> Actor:
    """The actor with the ILQL heads stored in `path`. If there are none, a model that `learns` gets new ones.

    Without `guidance`, the stored value is used.
    """
    file = optional_file(path, HEADS_FILE)
    if file is None:
        return GuidedActor(actor, guidance or 0.0) if learns else actor
    with safe_open(file, "pt") as stored:
        if guidance is None:
            guidance = float(stored.metadata()["guidance"])
        guided = GuidedActor(actor, guidance, learns)
        for name in stored.keys():  # noqa: SIM118 - it is no mapping
            guided.get_parameter(name).data.copy_(stored.get_tensor(name))
    if learns:
        guided.target.load_state_dict(guided.q.state_dict())
    return guided
