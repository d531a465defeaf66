"""The two heads on a backbone. Their `forward` is the root that a strategy wraps."""

import torch
from torch import Tensor, nn

from lightrft_like.models.backbone import Backbone
from lightrft_like.models.batching import MicroBatch
from lightrft_like.models.head import HeadShape, token_logprobs


class Actor(nn.Module):
    def __init__(self, backbone: Backbone, shape: HeadShape) -> None:
        super().__init__()
        self.backbone = backbone
        self.shape = shape

    def forward(self, batch: MicroBatch, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        """Log-probs and entropies, each [trained tokens], in the order of the batch's rollouts."""
        states, targets = self.backbone(batch)
        head = self.backbone.model.get_output_embeddings()
        return token_logprobs(states, head.weight, head.bias, targets, self.shape, temperature)

    def logits(self, states: Tensor) -> Tensor:
        """[sequences, hidden] -> [sequences, vocabulary], for sampling."""
        projected = self.backbone.model.get_output_embeddings()(states)
        return self.shape.finish(projected[:, : self.shape.vocabulary], 1.0)


class Critic(nn.Module):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone
        head = backbone.model.get_output_embeddings()
        # The output layer never runs, though some models look at its dtype. If tied, the embedding keeps the tensor.
        del head.weight
        head.weight, head.bias = torch.empty(0), None
        # From zero, the first advantages are the rewards, not the noise of a random head.
        self.value = nn.Linear(head.in_features, 1, device=backbone.device)
        nn.init.zeros_(self.value.weight)
        nn.init.zeros_(self.value.bias)

    def forward(self, batch: MicroBatch) -> Tensor:
        """The value of the state before each trained token, [trained tokens]."""
        return self.value(self.backbone(batch)[0])[:, 0].float()
