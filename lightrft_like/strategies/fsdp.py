"""FSDP2: weights, gradients and optimizer state sharded over all ranks, or over groups of them."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from lightrft_like.config import OptimConfig
from lightrft_like.strategies.base import Learner, Runner, Strategy
from lightrft_like.strategies.ddp import TorchLearner
from lightrft_like.strategies.placement import Twin, place
from lightrft_like.strategies.sharded_root import Shell, split_units


class FullySharded(Strategy):
    is_sharded = True

    @property
    def layout(self) -> str:
        return f"fsdp on {self.world.size} ranks, {self.config.shard_ranks or self.world.size} to a copy"

    @property
    def weight_dtype(self) -> torch.dtype:
        """Of the weights that a forward pass sees."""
        return self.dtype

    @cached_property
    def mesh(self) -> DeviceMesh:
        shards = self.config.shard_ranks or self.world.size
        if shards == self.world.size:
            return init_device_mesh(self.world.device.type, (shards,), mesh_dim_names=("shard",))
        shape = self.world.size // shards, shards
        return init_device_mesh(self.world.device.type, shape, mesh_dim_names=("replicate", "shard"))

    def learner(self, module: nn.Module, optim: OptimConfig) -> Learner:
        twin = Twin(module, self.world.device, self.dtype)
        return _ShardedLearner(module, self, optim, self._shard(module, None, self.config.offload == "all"), twin)

    def frozen(self, module: nn.Module) -> Runner:
        root = self._shard(module.requires_grad_(False), self.weight_dtype, self.config.offload_reference)
        return Runner(module, self, root)

    def _shard(self, module: nn.Module, stored: torch.dtype | None, offload: bool) -> Shell:
        """A layer at a time, so that no rank but the first ever holds the whole model."""
        layers, rest = split_units(module)
        shell = Shell(module, self.autocast)
        shell.module = module
        precision = MixedPrecisionPolicy(self.weight_dtype, torch.float32, cast_forward_inputs=False)
        resting = CPUOffloadPolicy(pin_memory=self.world.device.type == "cuda") if offload else OffloadPolicy()
        for unit, parts in [*((layer, layer.modules()) for layer in layers), (shell, rest)]:
            place(parts, self.world, stored)
            sharded: Any = fully_shard(
                unit, mesh=self.mesh, reshard_after_forward=True, mp_policy=precision, offload_policy=resting
            )
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)  # gloo has no pre-multiplied sum
        return shell


class _ShardedLearner(TorchLearner):
    strategy: FullySharded

    def __init__(self, module: nn.Module, strategy: Strategy, config: OptimConfig, shell: Shell, twin: Twin) -> None:
        super().__init__(module, strategy, config, shell)
        self._twin = twin

    def _whole(self, local: Tensor, parameter: Any) -> Tensor:
        # `from_local` would copy an offloaded shard to the mesh's device, and a checkpoint is read in place.
        return DTensor(local, parameter._spec, requires_grad=False)

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        square = nn.utils.get_total_norm([g for g in gradients if g.numel()]).square().to(self.strategy.world.device)
        dist.all_reduce(square, group=self.strategy.mesh.get_group("shard"))
        return square.sqrt()

    @contextmanager
    def unsharded(self, names: Collection[str] | None = None) -> Iterator[Any]:
        device, dtype = self.strategy.world.device, self.strategy.dtype
        with self._twin.filled(self.module, lambda shard: shard.to(device, dtype).full_tensor(), names) as module:
            yield module
