"""DeepSpeed ZeRO 1, 2 and 3 for the models that train. The frozen reference is sharded as under `fsdp`."""

import logging
import math
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lightrft_like.config import OptimConfig
from lightrft_like.errors import import_extra
from lightrft_like.models.batching import filler
from lightrft_like.strategies import optimizers
from lightrft_like.strategies.base import Learner, State, stored_name
from lightrft_like.strategies.fsdp import FullySharded
from lightrft_like.strategies.placement import Twin, from_rank, part_of, place
from lightrft_like.strategies.sharded_root import Shell, split_units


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
        # Its shared-memory collectives for CPUs would be compiled at start-up, for a minute; gloo serves.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(dist_init_required=False)
        return deepspeed

    def settings(self, optim: OptimConfig, bucket: int) -> dict[str, Any]:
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
        self.deepspeed, self.world, dtype = strategy.deepspeed, strategy.world, strategy.weight_dtype
        self._partitioned = strategy.config.zero_stage == 3
        self._twin = Twin(module, self.world.device, dtype) if self._partitioned else None
        trained = {stored_name(name): p.detach() for name, p in module.named_parameters() if p.requires_grad}
        self._shapes = {name: tensor.to("meta") for name, tensor in trained.items()}
        if dtype == torch.float32:
            trained = {}  # otherwise kept, since DeepSpeed makes its masters from the rounded weights
        largest_layer = max(sum(p.numel() for p in layer.parameters()) for layer in split_units(module)[0] or [module])
        settings = strategy.settings(config, bucket=largest_layer)
        shell = self._build_shell(module, strategy, settings)
        super().__init__(module, strategy, config, shell)
        matrices = [(parameter, self._shapes[name].ndim > 1) for name, parameter in self.parameters.items()]
        self.optimizer = optimizers.make_optimizer(matrices, config)
        buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        self.root = self.engine = self.deepspeed.initialize(model=shell, optimizer=self.optimizer, config=settings)[0]
        for name, buffer in module.named_buffers():
            buffer.data = buffers[name]  # undo any rounding to bf16
        if self._partitioned and dtype == torch.float32 and strategy.config.offload == "none":
            zero = self.engine.optimizer  # in fp32 its masters would be a second copy of the same numbers
            for master, weights in zip(
                zero.fp32_partitioned_groups_flat, zero.fp16_partitioned_groups_flat, strict=True
            ):
                master.data = weights.data
        for name, tensor in trained.items():
            self._set(name, None, from_rank(0, tensor, self.world))
        self._idle_update()
        if not self._partitioned:  # it links parameters to their moments when only the first group has any
            self.engine.optimizer._relink_hp_params_optimizer_state()
        optimizers.set_updates(self.optimizer, 0)

    def _build_shell(self, module: nn.Module, strategy: Zero, settings: dict[str, Any]) -> Shell:
        """DeepSpeed hooks every module that it can see. It is shown the layers, as leaves, and the other
        parameters as the shell's own, so that a tower which runs on one rank only causes no collective."""
        layers, rest = split_units(module)
        shell = Shell(module, strategy.autocast)

        def partition(unit: nn.Module) -> None:
            if self._partitioned:
                offloaded = "cpu" if strategy.config.offload == "all" else None
                self.deepspeed.zero.Init(unit, config_dict_or_path=settings, remote_device=offloaded)

        for layer in layers:
            place(layer.modules(), self.world, strategy.weight_dtype)
            partition(layer)
        place(rest, self.world, strategy.weight_dtype)
        for index, parameter in enumerate(shell.rest()):
            setattr(shell, f"rest_{index}", parameter)
        partition(shell)
        shell.layers = nn.ModuleList(layers)
        if layers:
            self.deepspeed.utils.set_z3_leaf_modules(shell, list({type(layer) for layer in layers}))
        return shell

    def _idle_update(self) -> None:
        """At a rate of zero. It makes the optimizer's state, and copies the masters to the compute weights."""
        output = self([filler()])
        self.backward((output if isinstance(output, Tensor) else output[0]).sum())
        optimizers.set_rate(self.optimizer, 0.0)
        self.engine.step()

    def backward(self, loss: Tensor) -> None:
        self.engine.backward(loss * self.world.size)  # DeepSpeed averages over ranks

    def _apply(self) -> float:
        self.engine.step()
        return math.inf if self.engine.optimizer.overflow else float(self.engine.get_global_grad_norm())

    def _owner(self, index: int) -> int:
        """In a checkpoint each rank holds some of the parameters, whole."""
        return index % self.world.size

    def tensors(self, moment: str | None = None, prefix: str = "") -> dict[str, Tensor]:
        tensors, utils = {}, self.deepspeed.utils
        for index, (name, parameter) in enumerate(self.parameters.items()):
            if not name.startswith(prefix):
                continue
            whole = (
                utils.safe_get_full_optimizer_state(parameter, moment)
                if moment
                else utils.safe_get_full_fp32_param(parameter)
            )
            if self._owner(index) == self.world.rank:
                tensors[name] = whole.detach().to("cpu", copy=True)
        return tensors

    def joined(self, tensors: dict[str, Tensor], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        for index, (name, shape) in enumerate(self._shapes.items()):
            if name.startswith(prefix):
                yield name, from_rank(self._owner(index), tensors.get(name, shape), self.world)

    def load_state(self, read: Callable[[State], None]) -> None:
        def spread(tensors: dict[str, Tensor], moment: str | None) -> None:
            for name, whole in self.joined(tensors):
                self._set(name, moment, whole)

        def read_and_spread(state: State) -> None:
            weights = {"model": state.pop("model")}
            read(weights)
            spread(weights["model"], None)
            self._idle_update()  # before the moments are read, since it decays them
            read(state)
            for moment in optimizers.MOMENTS if self.portable else ():
                spread(state[moment], moment)

        super().load_state(read_and_spread)

    def _set(self, name: str, moment: str | None, whole: Tensor) -> None:
        parameter: Any = self.parameters[name]
        scope, arguments = "full", [parameter, whole]
        if self._partitioned:  # its setter for whole tensors fails unless the ranks divide the size
            scope, arguments = "local", [parameter, part_of(parameter, whole, self.world)]
        if moment:
            getattr(self.deepspeed.utils, f"safe_set_{scope}_optimizer_state")(*arguments, moment)
        else:
            getattr(self.deepspeed.utils, f"safe_set_{scope}_fp32_param")(*arguments)

    def local_weights(self) -> list[Tensor]:
        self.engine.empty_partition_cache()  # a prefetched copy would miss any change
        return super().local_weights()

    @contextmanager
    def unsharded(self, names: Collection[str] | None = None) -> Iterator[Any]:
        def gather(parameter: nn.Parameter) -> Tensor:
            with self.deepspeed.zero.GatheredParameters([parameter]):
                return parameter.detach().clone()

        if self._twin is None:
            yield self.module
            return
        self.engine.empty_partition_cache()
        with self._twin.filled(self.module, gather, names) as module:
            yield module
