"""A whole copy of each model on every rank. With one rank, this is plain PyTorch."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightrft_like.config import OptimConfig
from lightrft_like.models.head import ADDS_DIRECTLY
from lightrft_like.strategies import optimizers
from lightrft_like.strategies.base import Learner, Runner, Strategy
from lightrft_like.strategies.placement import local_of, place


class Replicated(Strategy):
    layout = "whole"

    def learner(self, module: nn.Module, optim: OptimConfig) -> Learner:
        model = self._placed(module).backbone.model
        embeddings = model.get_input_embeddings()
        setattr(model.get_output_embeddings().weight, ADDS_DIRECTLY, True)
        if self.world.device.type == "cpu" and isinstance(embeddings, nn.Embedding) and embeddings.weight.requires_grad:
            embeddings.sparse = True  # or every pass would fill a table of zeros for the few rows that it used
            embeddings.weight.register_post_accumulate_grad_hook(_densify)
        return TorchLearner(module, self, optim)

    def frozen(self, module: nn.Module) -> Runner:
        return (_Resting if self.config.offload_reference else Runner)(self._placed(module.requires_grad_(False)), self)

    def _placed(self, module: Any) -> Any:
        # A frozen projection would be rounded to the same values at every call.
        head = set(module.backbone.model.get_output_embeddings().modules())  # with an adapter, it has parts
        for part in module.modules():
            if (type(part) is nn.Linear and part not in head) or type(part).__name__.endswith("Experts"):
                for weight in part.parameters(recurse=False):
                    if weight.ndim > 1 and not any(p.requires_grad for p in part.parameters()):
                        weight.data = weight.data.to(self.dtype)
        place(module.modules(), self.world)
        return module


def _densify(weight: Any) -> None:
    weight.grad = weight.grad.to_dense()


class _Resting(Runner):
    def __init__(self, module: nn.Module, strategy: Strategy) -> None:
        super().__init__(module.cpu(), strategy)

    @contextmanager
    def active(self) -> Iterator[None]:
        self.module.to(self.strategy.world.device)
        yield
        self.module.cpu()


class TorchLearner(Learner):
    """The optimizer sees plain local tensors, so the fused and 8-bit kernels serve shards as they do whole weights."""

    def __init__(
        self, module: nn.Module, strategy: Strategy, config: OptimConfig, root: Callable[..., Any] | None = None
    ) -> None:
        super().__init__(module, strategy, config, root)
        self._locals = {name: local_of(parameter) for name, parameter in self.parameters.items()}
        held = [(local, self.parameters[name].ndim > 1) for name, local in self._locals.items() if local.numel()]
        self.optimizer = optimizers.make_optimizer(held, config)
        # Optimizers make their state at the first update, which a critic's warm-up or a resume comes before.
        optimizers.set_rate(self.optimizer, 0.0)
        zeros = torch.zeros_like(max((local for local, _ in held), key=Tensor.numel)).flatten()
        for local, _ in held:
            local.grad = zeros[: local.numel()].view_as(local)
        self.optimizer.step()
        self.optimizer.zero_grad()
        optimizers.set_updates(self.optimizer, 0)

    def _whole(self, local: Tensor, parameter: Any) -> Tensor:
        return local

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        """Summed over ranks once per update, so that they are free to make different numbers of passes."""
        if self.strategy.world.size > 1:
            for work in [dist.all_reduce(gradient, async_op=True) for gradient in gradients]:
                work.wait()
        return nn.utils.get_total_norm(gradients)

    def _apply(self) -> float:
        gradients = []
        for name, parameter in self.parameters.items():
            local = self._locals[name]
            local.data = local_of(parameter)  # FSDP moves its shards when it first runs
            # A parameter that this update did not reach has a gradient of zero, on any number of ranks.
            gradients.append(torch.zeros_like(local) if parameter.grad is None else local_of(parameter.grad))
            local.grad, parameter.grad = gradients[-1], None
        norm = self._norm(gradients)
        if math.isfinite(norm):
            if norm > (self.config.max_grad_norm or math.inf):
                nn.utils.clip_grads_with_norm_(self._locals.values(), self.config.max_grad_norm or 0, norm)
            self.optimizer.step()
        self.optimizer.zero_grad()
        return float(norm)

    def tensors(self, moment: str | None = None, prefix: str = "") -> dict[str, Tensor]:
        tensors = {}
        for name, parameter in self.parameters.items():
            if not name.startswith(prefix):
                continue
            local = local_of(parameter)
            if moment and local.numel():
                local = self.optimizer.state[self._locals[name]][moment]
            tensors[name] = self._whole(local, parameter)
        return tensors
