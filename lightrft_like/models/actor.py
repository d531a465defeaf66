"""The heads on a backbone. Their `forward` is the root that a strategy wraps."""

import torch
from torch import Tensor, nn

from lightrft_like.models.backbone import Backbone
from lightrft_like.models.batching import MicroBatch
from lightrft_like.models.head import HeadShape, token_logprobs
from lightrft_like.models.lora import head_operands


class Actor(nn.Module):
    def __init__(self, backbone: Backbone, shape: HeadShape) -> None:
        super().__init__()
        self.backbone = backbone
        self.shape = shape

    def forward(
        self, batch: MicroBatch, temperature: float = 1.0, with_imbalance: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Log-probs and entropies, each [trained tokens] in the order of the rollouts, and the experts' loss."""
        found, head = self.backbone(batch, with_imbalance), self.backbone.model.get_output_embeddings()
        logprobs, entropy = token_logprobs(*head_operands(head, found.states), found.targets, self.shape, temperature)
        return found.whole(logprobs), found.whole(entropy), found.imbalance

    def logits(self, states: Tensor) -> Tensor:
        """[sequences, hidden] -> [sequences, vocabulary], for sampling."""
        projected = self.backbone.model.get_output_embeddings()(states)
        return self.guided(self.shape.finish(projected[:, : self.shape.vocabulary], 1.0), states)

    def guided(self, logits: Tensor, states: Tensor) -> Tensor:
        return logits


class Critic(nn.Module):
    def __init__(self, backbone: Backbone, start: Tensor | None = None) -> None:
        super().__init__()
        self.backbone = backbone
        # From zero, the first advantages are the rewards, not the noise of a random head.
        self.value = nn.Linear(backbone.drop_head(), 1, device=backbone.device)
        nn.init.zeros_(self.value.weight)
        nn.init.zeros_(self.value.bias)
        if start is not None:  # a reward model's head, [heads, hidden]
            self.value.weight.data.copy_(start.sum(0))

    def forward(self, batch: MicroBatch) -> Tensor:
        """The value of the state before each trained token, [trained tokens]."""
        found = self.backbone(batch)
        with torch.autocast(found.states.device.type, enabled=False):  # bf16 would round a value to two digits
            values = nn.functional.linear(found.states.float(), self.value.weight.float(), self.value.bias.float())
        return found.whole(values[:, 0])
