"""Every use of a name that is not part of DeepSpeed's documented API. tests/test_library_internals.py checks each.

`engine` is what `deepspeed.initialize` returns. This module does not import DeepSpeed, which is optional.
"""

from typing import Any

from torch import Tensor


def zero3_shard(parameter: Any) -> Tensor | None:
    """This rank's flat shard of a parameter's compute weights, or None if ZeRO-3 has not partitioned it.

    The public `safe_get_local_fp32_param` gives the master weights instead, and only of a parameter that trains.
    """
    return getattr(parameter, "ds_tensor", None)


def zero3_shard_size(parameter: Any) -> int:
    """The length of every rank's shard, with its padding. No public call gives it."""
    return parameter.ds_tensor.ds_numel


def disable_shared_memory_collectives(deepspeed: Any) -> None:
    """On a CPU it would spend a minute compiling them at start-up, though gloo is enough. No setting stops that."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def share_master_weights(engine: Any) -> None:
    """In fp32, ZeRO-3's master weights would be a second copy of the same numbers. No setting avoids that copy."""
    masters = engine.optimizer.fp32_partitioned_groups_flat
    compute_weights = engine.optimizer.fp16_partitioned_groups_flat  # named so whatever their dtype
    for master, weights in zip(masters, compute_weights, strict=True):
        master.data = weights.data


def link_optimizer_state(engine: Any) -> None:
    """Makes `safe_get_full_optimizer_state` work for every parameter under ZeRO-1 and ZeRO-2.

    DeepSpeed links parameters to their Adam moments in the first update, when only the first parameter group has any.
    """
    engine.optimizer._relink_hp_params_optimizer_state()


def gradient_overflowed(engine: Any) -> bool:
    """Whether the last `step` was skipped because the gradient was not finite. Only the optimizer records it."""
    return engine.optimizer.overflow
