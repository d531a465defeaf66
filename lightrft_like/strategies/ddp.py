"""Data parallelism with a whole copy of each model on every rank. With one rank, this is plain PyTorch."""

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
from lightrft_like.strategies.placement import broadcast_weights, local_shard


class Replicated(Strategy):
    layout = "whole"

    def learner(self, module: nn.Module, optim: OptimConfig) -> Learner:
        self._place(module)
        model: Any = module.get_submodule("backbone.model")
        # No back end hooks the head's gradient here, so the chunked head may add to `.grad` itself.
        setattr(model.get_output_embeddings().weight, ADDS_DIRECTLY, True)
        embeddings = model.get_input_embeddings()
        if self.world.device.type == "cpu" and isinstance(embeddings, nn.Embedding) and embeddings.weight.requires_grad:
            # A dense gradient would fill a whole table with zeros in every micro-batch, for the few rows that it used.
            embeddings.sparse = True
            embeddings.weight.register_post_accumulate_grad_hook(_densify)
        return TorchLearner(module, self, optim)

    def frozen(self, module: nn.Module) -> Runner:
        self._place(module.requires_grad_(False))
        return _OffloadedRunner(module, self) if self.config.offload_reference else Runner(module, self)

    def _place(self, module: Any) -> None:
        self._cast_frozen_projections(module)
        broadcast_weights(module.modules(), self.world)

    def _cast_frozen_projections(self, module: Any) -> None:
        """Stores them in the compute dtype, since autocast would round them to the same values in every call."""
        head_modules = set(module.backbone.model.get_output_embeddings().modules())  # several, with an adapter
        for part in module.modules():
            is_linear = type(part) is nn.Linear and part not in head_modules
            is_experts = type(part).__name__.endswith("Experts")
            if (is_linear or is_experts) and not any(parameter.requires_grad for parameter in part.parameters()):
                for weight in part.parameters(recurse=False):
                    if weight.ndim > 1:
                        weight.data = weight.data.to(self.dtype)


def _densify(weight: Any) -> None:
    weight.grad = weight.grad.to_dense()


class _OffloadedRunner(Runner):
    """Stays in host memory, except inside `active`."""

    def __init__(self, module: nn.Module, strategy: Strategy) -> None:
        super().__init__(module.cpu(), strategy)

    @contextmanager
    def active(self) -> Iterator[None]:
        self.module.to(self.strategy.world.device)
        yield
        self.module.cpu()


class TorchLearner(Learner):
    """The learner of DDP, and the base of FSDP's.

    The optimizer gets plain local tensors, not DTensors, so that the fused and 8-bit kernels work on shards too.
    """

    def __init__(
        self, module: nn.Module, strategy: Strategy, config: OptimConfig, root: Callable[..., Any] | None = None
    ) -> None:
        super().__init__(module, strategy, config, root)
        self._shards = {name: local_shard(parameter) for name, parameter in self.parameters.items()}
        # A rank's shard of a small parameter can be empty.
        optimized = {name: shard for name, shard in self._shards.items() if shard.numel()}
        self.optimizer = optimizers.make_optimizer(
            [(shard, self.parameters[name].ndim > 1) for name, shard in optimized.items()], config
        )
        self._create_optimizer_state(list(optimized.values()))

    def _create_optimizer_state(self, shards: list[Tensor]) -> None:
        """An optimizer makes its state in its first update, but a checkpoint may be saved or loaded before that.

        So this makes an update that changes nothing.
        """
        optimizers.set_rate(self.optimizer, 0.0)
        zeros = torch.zeros_like(max(shards, key=Tensor.numel)).flatten()  # one buffer serves as all the gradients
        for shard in shards:
            shard.grad = zeros[: shard.numel()].view_as(shard)
        self.optimizer.step()
        self.optimizer.zero_grad()
        optimizers.set_updates(self.optimizer, 0)

    def _reduce_gradients(self, gradients: list[Tensor]) -> Tensor:
        """Sums the gradients over the ranks, and returns their total norm.

        It happens once per update and not in the backward pass, so ranks may run different numbers of micro-batches.
        """
        if self.strategy.world.size > 1:
            reductions = [dist.all_reduce(gradient, async_op=True) for gradient in gradients]
            for reduction in reductions:
                reduction.wait()
        return nn.utils.get_total_norm(gradients)

    def _clip_and_step(self) -> float:
        gradients = []
        for name, parameter in self.parameters.items():
            shard = self._shards[name]
            shard.data = local_shard(parameter)  # FSDP moves its shards when it first runs
            # A parameter that this update did not reach has a gradient of zero, on any number of ranks.
            gradient = torch.zeros_like(shard) if parameter.grad is None else local_shard(parameter.grad)
            shard.grad = gradient
            parameter.grad = None
            gradients.append(gradient)
        norm = self._reduce_gradients(gradients)
        max_norm = self.config.max_grad_norm
        if math.isfinite(norm):
            if max_norm and norm > max_norm:
                nn.utils.clip_grads_with_norm_(self._shards.values(), max_norm, norm)
            self.optimizer.step()
        self.optimizer.zero_grad()
        return float(norm)

    def tensors(self, moment: str | None = None, prefix: str = "") -> dict[str, Tensor]:
        tensors = {}
        for name, parameter in self.parameters.items():
            if not name.startswith(prefix):
                continue
            shard = local_shard(parameter)
            if moment and shard.numel():
                shard = self.optimizer.state[self._shards[name]][moment]
            tensors[name] = self._for_checkpoint(shard, parameter)
        return tensors

    def _for_checkpoint(self, shard: Tensor, parameter: Any) -> Tensor:
        """Under DDP, the local tensor is already the whole one."""
        return shard
