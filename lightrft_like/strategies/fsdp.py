"""FSDP2: weights, gradients and optimizer state sharded over all ranks, or over groups of them."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from lightrft_like import torch_internals
from lightrft_like.config import OptimConfig
from lightrft_like.strategies.base import Learner, Runner, Strategy
from lightrft_like.strategies.ddp import TorchLearner
from lightrft_like.strategies.placement import broadcast_weights
from lightrft_like.strategies.sharded_root import ShardedRoot, split_layers
from lightrft_like.strategies.unsharded_copy import UnshardedCopy


class FullySharded(Strategy):
    is_sharded = True

    @property
    def layout(self) -> str:
        return f"fsdp on {self.world.size} ranks, {self.config.shard_ranks or self.world.size} to a copy"

    @property
    def weight_dtype(self) -> torch.dtype:
        """The dtype of the weights that a forward pass sees."""
        return self.dtype

    @cached_property
    def mesh(self) -> DeviceMesh:
        shards = self.config.shard_ranks or self.world.size
        if shards == self.world.size:
            return init_device_mesh(self.world.device.type, (shards,), mesh_dim_names=("shard",))
        shape = self.world.size // shards, shards
        return init_device_mesh(self.world.device.type, shape, mesh_dim_names=("replicate", "shard"))

    def learner(self, module: nn.Module, optim: OptimConfig) -> Learner:
        copy = UnshardedCopy(module, self.world.device, self.dtype)
        root = self._shard(module, storage_dtype=None, offload=self.config.offload == "all")
        return _FsdpLearner(module, self, optim, root, copy)

    def frozen(self, module: nn.Module) -> Runner:
        module.requires_grad_(False)
        root = self._shard(module, storage_dtype=self.weight_dtype, offload=self.config.offload_reference)
        return Runner(module, self, root)

    def _shard(self, module: nn.Module, storage_dtype: torch.dtype | None, offload: bool) -> ShardedRoot:
        """Broadcasts and shards a layer at a time, so that no rank but the first ever holds the whole model.

        Without a `storage_dtype`, the shards keep the dtype that the weights were loaded in.
        """
        layers, root_modules = split_layers(module)
        root = ShardedRoot(module, self.autocast)
        root.module = module
        precision = MixedPrecisionPolicy(self.weight_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        offloading = CPUOffloadPolicy(pin_memory=self.world.device.type == "cuda") if offload else OffloadPolicy()

        def shard_unit(unit: nn.Module, modules: Iterable[nn.Module]) -> None:
            broadcast_weights(modules, self.world, storage_dtype)
            sharded: Any = fully_shard(
                unit, mesh=self.mesh, reshard_after_forward=True, mp_policy=precision, offload_policy=offloading
            )
            sharded.set_gradient_divide_factor(1.0)  # gradients are summed over the ranks, not averaged
            sharded.set_force_sum_reduction_for_comms(True)  # gloo has no pre-multiplied sum

        for layer in layers:
            shard_unit(layer, layer.modules())
        shard_unit(root, root_modules)
        return root


class _FsdpLearner(TorchLearner):
    strategy: FullySharded

    def __init__(
        self, module: nn.Module, strategy: Strategy, config: OptimConfig, root: ShardedRoot, copy: UnshardedCopy
    ) -> None:
        super().__init__(module, strategy, config, root)
        self._unsharded_copy = copy

    def _for_checkpoint(self, shard: Tensor, parameter: Any) -> Tensor:
        return torch_internals.dtensor_like(parameter, shard)

    def _reduce_gradients(self, gradients: list[Tensor]) -> Tensor:
        """FSDP has summed them in the backward pass, so only the norm is left to combine across the shards."""
        local_norm = nn.utils.get_total_norm([gradient for gradient in gradients if gradient.numel()])
        squared = local_norm.square().to(self.strategy.world.device)
        dist.all_reduce(squared, group=self.strategy.mesh.get_group("shard"))
        return squared.sqrt()

    @contextmanager
    def unsharded(self, names: Collection[str] | None = None) -> Iterator[Any]:
        def gather(parameter: Any) -> Tensor:
            return parameter.to(self.strategy.world.device, self.strategy.dtype).full_tensor()

        with self._unsharded_copy.filled(self.module, gather, names) as module:
            yield module
