"""A whole copy of each model on every rank. With one rank, this is plain PyTorch."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lightrft_like.config import OptimConfig
from lightrft_like.strategies.base import Learner, Runner, Strategy, make_adamw


class Replicated(Strategy):
    def learner(self, module: nn.Module, optim: OptimConfig) -> Learner:
        return TorchLearner(module, self, optim)

    def frozen(self, module: nn.Module) -> Runner:
        return Runner(module.requires_grad_(False), self)


class TorchLearner(Learner):
    def __init__(self, module: nn.Module, strategy: Strategy, config: OptimConfig) -> None:
        super().__init__(module, strategy)
        self.config = config
        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.optimizer = make_adamw(module, config)

    def step(self, rate: float) -> float:
        # A parameter that this update did not reach has a gradient of zero, on any number of ranks.
        for parameter in self.parameters.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self._reduce()
        norm = float(nn.utils.clip_grad_norm_(self.parameters.values(), self.config.max_grad_norm or math.inf))
        if math.isfinite(norm):
            for group in self.optimizer.param_groups:
                group["lr"] = rate
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def _reduce(self) -> None:
        """Once per update, so ranks are free to make different numbers of passes."""
        if self.strategy.world.size > 1:
            for work in [dist.all_reduce(p.grad, async_op=True) for p in self.parameters.values()]:
                work.wait()

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"model": {name: p.detach() for name, p in self.parameters.items()}}
        for name, parameter in self.parameters.items():
            moments = self.optimizer.state[parameter]
            if not moments:  # AdamW makes these at its first update, which a warm-up or a resume comes before
                moments["step"] = torch.zeros((), device=parameter.device)
                moments |= {"exp_avg": torch.zeros_like(parameter), "exp_avg_sq": torch.zeros_like(parameter)}
            for key in ("exp_avg", "exp_avg_sq"):
                state.setdefault(key, {})[name] = moments[key]
            state["step"] = moments["step"].cpu().clone()
        return state

    def load_state(self, state: dict[str, Any]) -> None:
        for moments in self.optimizer.state.values():  # the tensors themselves were filled in place
            moments["step"].copy_(state["step"])
