"""The policy and the critic: a backbone with a head. Their `forward` is the root that a strategy wraps."""

import torch
from torch import Tensor, nn

from lightrft_like.kernels.types import HeadShape
from lightrft_like.models.backbone import Backbone
from lightrft_like.models.batching import MicroBatch
from lightrft_like.models.head import token_logprobs
from lightrft_like.models.lora import head_operands


class Actor(nn.Module):
    def __init__(self, backbone: Backbone, shape: HeadShape) -> None:
        super().__init__()
        self.backbone = backbone
        self.shape = shape

    def forward(
        self, batch: MicroBatch, temperature: float = 1.0, with_imbalance: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Log-probs and entropies, each [trained tokens] in the order of the rollouts, and the load-balancing loss."""
        output = self.backbone(batch, with_imbalance)
        states, weight, bias = head_operands(self.backbone.model.get_output_embeddings(), output.states)
        logprobs, entropy = token_logprobs(states, weight, bias, output.targets, self.shape, temperature)
        return output.gather(logprobs), output.gather(entropy), output.imbalance

    def logits(self, states: Tensor) -> Tensor:
        """[sequences, hidden] -> [sequences, vocabulary] in fp32, for sampling."""
        projected = self.backbone.model.get_output_embeddings()(states)
        return self.apply_guidance(self.shape.logits(projected[:, : self.shape.vocabulary], 1.0), states)

    def apply_guidance(self, logits: Tensor, states: Tensor) -> Tensor:
        """Lets a subclass shift `logits` [sequences, vocabulary] before sampling, as ILQL does."""
        return logits


class Critic(nn.Module):
    def __init__(self, backbone: Backbone, reward_head: Tensor | None = None) -> None:
        """`reward_head` [heads, hidden] is a reward model's, for the value head to start from."""
        super().__init__()
        self.backbone = backbone
        hidden_size = backbone.drop_head()
        self.value = nn.Linear(hidden_size, 1, device=backbone.device)
        # Starting from zero, the first advantages are the rewards, not the noise of a random head.
        nn.init.zeros_(self.value.weight)
        nn.init.zeros_(self.value.bias)
        if reward_head is not None:
            self.value.weight.data.copy_(reward_head.sum(0))

    def forward(self, batch: MicroBatch) -> Tensor:
        """The value of the state before each trained token, [trained tokens]."""
        output = self.backbone(batch)
        with torch.autocast(output.states.device.type, enabled=False):  # bf16 would round a value to two digits
            values = nn.functional.linear(output.states.float(), self.value.weight.float(), self.value.bias.float())
        return output.gather(values[:, 0])
