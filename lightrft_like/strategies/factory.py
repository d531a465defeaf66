"""Makes the strategy that `strategy.name` names, and resolves `auto` for it and for the precision."""

import logging

import torch

from lightrft_like import torch_internals
from lightrft_like.config import StrategyConfig
from lightrft_like.distributed import World, require_process_group
from lightrft_like.errors import UserError
from lightrft_like.strategies.base import Strategy
from lightrft_like.strategies.ddp import Replicated
from lightrft_like.strategies.memory import Footprint
from lightrft_like.strategies.placement import memory_of

log = logging.getLogger(__name__)
_MODEL_SHARE = 0.5  # of a rank's memory; the rest is for activations and the KV cache


def make_strategy(config: StrategyConfig, precision: str, world: World, footprint: Footprint | None = None) -> Strategy:
    """Without a `footprint`, `auto` does not shard."""
    for key in ("sequence_parallel", "shard_ranks"):
        if world.size % (getattr(config, key) or 1):
            raise UserError(f"strategy.{key}: {getattr(config, key)} does not divide the job's {world.size} rank(s)")
    dtype = compute_dtype(precision, world.device)
    name, reason = _choose_strategy(world, dtype, footprint) if config.name == "auto" else (config.name, "")
    dtype_name = str(dtype).removeprefix("torch.")
    log.info("Strategy %s on %d %s rank(s) in %s%s.", name, world.size, world.device.type, dtype_name, reason)
    if name == "ddp":
        return Replicated(config, world, dtype)
    # Imported here, since a job that does not shard should not wait for torch to import FSDP.
    from lightrft_like.strategies.fsdp import FullySharded
    from lightrft_like.strategies.zero import Zero

    require_process_group(world.device)
    strategy_class = FullySharded if name == "fsdp" else Zero
    return strategy_class(config, world, dtype)


def _choose_strategy(world: World, dtype: torch.dtype, footprint: Footprint | None) -> tuple[str, str]:
    """The strategy that `auto` stands for, and the end of a sentence that says why."""
    if footprint is None or world.size == 1:
        return "ddp", ""
    needed = footprint.bytes_per_rank("ddp", 1, dtype.itemsize)
    _, total = memory_of(world.device)
    available = min(world.gather(total))
    name = "ddp" if needed <= _MODEL_SHARE * available else "fsdp"
    return name, f", because whole models would take {needed / 2**30:.1f} of each rank's {available / 2**30:.0f} GB"


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`auto` is bf16 where the hardware multiplies bf16 matrices faster than fp32 ones."""
    if precision != "auto":
        use_bf16 = precision == "bf16"
    elif device.type == "cuda":
        use_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        use_bf16 = torch_internals.cpu_has_amx()
    return torch.bfloat16 if use_bf16 else torch.float32
