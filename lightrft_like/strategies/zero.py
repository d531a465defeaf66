"""DeepSpeed ZeRO 1, 2 and 3 for the models that train. The frozen reference is sharded as under `fsdp`."""

import logging
import math
import os
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lightrft_like.config import OptimConfig
from lightrft_like.errors import import_extra
from lightrft_like.models.batching import dummy_group
from lightrft_like.strategies import deepspeed_internals, optimizers
from lightrft_like.strategies.base import Learner, State, stored_name
from lightrft_like.strategies.fsdp import FullySharded
from lightrft_like.strategies.placement import broadcast, broadcast_weights, shard_like
from lightrft_like.strategies.sharded_root import ShardedRoot, split_layers
from lightrft_like.strategies.unsharded_copy import UnshardedCopy


class Zero(FullySharded):
    @property
    def layout(self) -> str:
        return f"deepspeed stage {self.config.zero_stage} on {self.world.size} ranks"

    @property
    def weight_dtype(self) -> torch.dtype:
        # Stage 1 adds up micro-batches in the weights' dtype, so its weights stay in fp32 under autocast.
        return torch.float32 if self.config.zero_stage == 1 else self.dtype

    @cached_property
    def deepspeed(self) -> Any:
        os.environ.setdefault("DS_ACCELERATOR", self.world.device.type)
        os.environ.setdefault("LOCAL_RANK", "0")
        deepspeed = import_extra("deepspeed", "strategy.name", "deepspeed")
        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
        # ZeRO-3 calls collectives that torch has deprecated, which a user can do nothing about.
        deprecated = r"`torch\.distributed\.(all_gather_into_tensor|reduce_scatter_tensor)` is deprecated"
        warnings.filterwarnings("ignore", deprecated, FutureWarning)
        deepspeed_internals.disable_shared_memory_collectives(deepspeed)
        deepspeed.init_distributed(dist_init_required=False)
        return deepspeed

    def deepspeed_config(self, optim: OptimConfig, bucket: int) -> dict[str, Any]:
        """`bucket` is the number of parameters that DeepSpeed gathers, reduces or updates at a time."""
        on_cpu = {"device": "cpu", "pin_memory": self.world.device.type == "cuda"}
        zero: dict[str, Any] = {"stage": self.config.zero_stage, "reduce_bucket_size": bucket}
        if self.config.zero_stage == 3:  # nothing stays gathered between passes, and the update goes in small parts
            zero |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
            zero |= {"stage3_prefetch_bucket_size": bucket, "sub_group_size": bucket}
        if self.config.offload != "none":
            zero["offload_optimizer"] = on_cpu
        if self.config.offload == "all":
            zero["offload_param"] = on_cpu
        return {
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,  # `step` closes an update, after any number of micro-batches
            "gradient_clipping": optim.max_grad_norm or 0.0,
            "bf16": {"enabled": self.weight_dtype == torch.bfloat16},
            "data_types": {"grad_accum_dtype": "fp32"},
            "communication_data_type": "fp32",
            "zero_optimization": zero,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }

    def learner(self, module: nn.Module, optim: OptimConfig) -> Learner:
        return _ZeroLearner(module, self, optim)


class _ZeroLearner(Learner):
    strategy: Zero

    def __init__(self, module: nn.Module, strategy: Zero, config: OptimConfig) -> None:
        self.deepspeed = strategy.deepspeed
        self.world = strategy.world
        self._is_stage_3 = strategy.config.zero_stage == 3
        is_fp32 = strategy.weight_dtype == torch.float32
        self._unsharded_copy: UnshardedCopy | None = None
        if self._is_stage_3:
            self._unsharded_copy = UnshardedCopy(module, self.world.device, strategy.weight_dtype)
        fp32_weights = {stored_name(name): p.detach() for name, p in module.named_parameters() if p.requires_grad}
        # ZeRO-3 empties the parameters, so their shapes are kept here.
        self._meta_tensors = {name: tensor.to("meta") for name, tensor in fp32_weights.items()}
        if is_fp32:
            fp32_weights = {}  # DeepSpeed's own master weights will be exact, so this memory can go

        layers, _ = split_layers(module)
        largest_layer = max(sum(p.numel() for p in layer.parameters()) for layer in layers or [module])
        deepspeed_config = strategy.deepspeed_config(config, bucket=largest_layer)
        root = self._build_root(module, strategy, deepspeed_config)
        super().__init__(module, strategy, config, root)
        self._initialize_engine(root, deepspeed_config)
        if self._is_stage_3 and is_fp32 and strategy.config.offload == "none":
            deepspeed_internals.share_master_weights(self.engine)
        # DeepSpeed has made its master weights from the bf16 ones, so the exact values are put back.
        for name, tensor in fp32_weights.items():
            self._set_full_tensor(name, None, broadcast(tensor, 0, self.world))

        self._empty_update()
        if not self._is_stage_3:
            deepspeed_internals.link_optimizer_state(self.engine)
        optimizers.set_updates(self.optimizer, 0)

    def _build_root(self, module: nn.Module, strategy: Zero, deepspeed_config: dict[str, Any]) -> ShardedRoot:
        """DeepSpeed hooks every module that it can see, and gathers its weights when it runs.

        So it is shown only the layers, as leaves, and the other parameters as the root's own. A tower that runs on
        one rank only then causes no collective.
        """
        layers, root_modules = split_layers(module)
        root = ShardedRoot(module, strategy.autocast)

        def partition(unit: nn.Module) -> None:
            if self._is_stage_3:
                offload_device = "cpu" if strategy.config.offload == "all" else None
                self.deepspeed.zero.Init(unit, config_dict_or_path=deepspeed_config, remote_device=offload_device)

        for layer in layers:
            broadcast_weights(layer.modules(), self.world, strategy.weight_dtype)
            partition(layer)
        broadcast_weights(root_modules, self.world, strategy.weight_dtype)
        for index, parameter in enumerate(root.root_parameters()):
            setattr(root, f"parameter_{index}", parameter)
        partition(root)
        root.layers = nn.ModuleList(layers)
        if layers:
            self.deepspeed.utils.set_z3_leaf_modules(root, list({type(layer) for layer in layers}))
        return root

    def _initialize_engine(self, root: ShardedRoot, deepspeed_config: dict[str, Any]) -> None:
        self.optimizer = optimizers.make_optimizer(
            [(parameter, self._meta_tensors[name].ndim > 1) for name, parameter in self.parameters.items()], self.config
        )
        # DeepSpeed rounds buffers to bf16 too, which would make rotary frequencies wrong at long positions.
        exact_buffers = {name: buffer.clone() for name, buffer in self.module.named_buffers()}
        self.engine, *_ = self.deepspeed.initialize(model=root, optimizer=self.optimizer, config=deepspeed_config)
        self.root = self.engine
        for name, buffer in self.module.named_buffers():
            buffer.data = exact_buffers[name]

    def _empty_update(self) -> None:
        """An update at a rate of zero. It creates the optimizer's state, and copies master to compute weights."""
        output = self([dummy_group()])
        self.backward((output if isinstance(output, Tensor) else output[0]).sum())
        optimizers.set_rate(self.optimizer, 0.0)
        self.engine.step()

    def backward(self, loss: Tensor) -> None:
        self.engine.backward(loss * self.world.size)  # DeepSpeed averages over the ranks, and we want the sum

    def _clip_and_step(self) -> float:
        self.engine.step()
        if deepspeed_internals.gradient_overflowed(self.engine):
            return math.inf
        return float(self.engine.get_global_grad_norm())

    def _checkpoint_rank(self, index: int) -> int:
        """ZeRO's flat shards fit no other layout. So in a checkpoint, the ranks take turns to hold whole parameters."""
        return index % self.world.size

    def tensors(self, moment: str | None = None, prefix: str = "") -> dict[str, Tensor]:
        tensors = {}
        for index, (name, parameter) in enumerate(self.parameters.items()):
            if not name.startswith(prefix):
                continue
            # Both getters are collectives, so every rank calls them for every parameter.
            if moment:
                full = self.deepspeed.utils.safe_get_full_optimizer_state(parameter, moment)
            else:
                full = self.deepspeed.utils.safe_get_full_fp32_param(parameter)
            if self._checkpoint_rank(index) == self.world.rank:
                tensors[name] = full.detach().to("cpu", copy=True)
        return tensors

    def full_tensors(self, tensors: dict[str, Tensor], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        for index, (name, meta_tensor) in enumerate(self._meta_tensors.items()):
            if name.startswith(prefix):
                yield name, broadcast(tensors.get(name, meta_tensor), self._checkpoint_rank(index), self.world)

    def load_state(self, read: Callable[[State], None]) -> None:
        """`tensors` gives copies here, so what is read into them has to be written back to DeepSpeed."""

        def write_back(tensors: dict[str, Tensor], moment: str | None) -> None:
            for name, full in self.full_tensors(tensors):
                self._set_full_tensor(name, moment, full)

        def read_and_write_back(state: State) -> None:
            weights = {"model": state.pop("model")}
            read(weights)
            write_back(weights["model"], None)
            self._empty_update()  # before the moments are read, since it decays them
            read(state)
            if self.portable:
                for moment in optimizers.MOMENTS:
                    write_back(state[moment], moment)

        super().load_state(read_and_write_back)

    def _set_full_tensor(self, name: str, moment: str | None, full: Tensor) -> None:
        """Sets a parameter's master weights, or one of its Adam moments."""
        parameter = self.parameters[name]
        utils = self.deepspeed.utils
        if self._is_stage_3:  # its setters for whole tensors fail unless the number of ranks divides the size
            value = shard_like(parameter, full, self.world)
            set_weights, set_moment = utils.safe_set_local_fp32_param, utils.safe_set_local_optimizer_state
        else:
            value = full
            set_weights, set_moment = utils.safe_set_full_fp32_param, utils.safe_set_full_optimizer_state
        if moment:
            set_moment(parameter, value, moment)
        else:
            set_weights(parameter, value)

    def local_weights(self) -> list[Tensor]:
        self.engine.empty_partition_cache()  # a prefetched copy would miss any change to these
        return super().local_weights()

    @contextmanager
    def unsharded(self, names: Collection[str] | None = None) -> Iterator[Any]:
        def gather(parameter: nn.Parameter) -> Tensor:
            with self.deepspeed.zero.GatheredParameters([parameter]):
                return parameter.detach().clone()

        if self._unsharded_copy is None:  # stages 1 and 2 keep whole weights on every rank
            yield self.module
            return
        self.engine.empty_partition_cache()
        with self._unsharded_copy.filled(self.module, gather, names) as module:
            yield module
