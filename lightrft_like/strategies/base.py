"""The seam between the trainers and the ways of running a model on many ranks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightrft_like.config import OptimConfig, StrategyConfig
from lightrft_like.distributed import World


class Strategy(ABC):
    lockstep = False  # whether every rank must make the same number of passes through a model

    def __init__(self, config: StrategyConfig, world: World, dtype: torch.dtype) -> None:
        self.config, self.world, self.dtype = config, world, dtype

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.world.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def token_budget(self, longest_prompt: int) -> int:
        """Tokens per forward pass. The default leaves room for responses after any prompt, or none would be shared."""
        default = 8192 if self.world.device.type == "cuda" else 1536
        return self.config.max_tokens_per_batch or max(default, longest_prompt + default // 2)

    @abstractmethod
    def learner(self, module: nn.Module, optim: OptimConfig) -> "Learner":
        """Wrap a model that trains."""

    @abstractmethod
    def frozen(self, module: nn.Module) -> "Runner":
        """Wrap a model that only scores."""


class Runner:
    def __init__(self, module: Any, strategy: Strategy) -> None:
        self.module, self.strategy = module, strategy

    def __call__(self, *args: Any) -> Any:
        with self.strategy.autocast():
            return self.module(*args)


class Learner(Runner, ABC):
    """A model with its optimizer. Gradients are summed over micro-batches and ranks, never averaged:
    the loss already carries the denominator of the whole update."""

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    @abstractmethod
    def step(self, rate: float) -> float:
        """Clip and apply the gradient; return its norm before clipping. If that is not finite, nothing changes."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """{"model": fp32 weights, "exp_avg": ..., "exp_avg_sq": ..., "step": ...}, keyed by parameter name."""

    @abstractmethod
    def load_state(self, state: dict[str, Any]) -> None:
        """Take over what was read into the result of `state`."""

    @contextmanager
    def whole(self) -> Iterator[Any]:
        """The model with all its current weights on this rank, for use without collectives."""
        yield self.module


def make_adamw(module: nn.Module, config: OptimConfig) -> torch.optim.AdamW:
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW([group for group in groups if group["params"]], betas=config.betas, fused=True)
