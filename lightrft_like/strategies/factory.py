"""Which strategy and precision a job gets."""

import logging

import torch

from lightrft_like.config import StrategyConfig
from lightrft_like.distributed import World, require_process_group
from lightrft_like.errors import UserError
from lightrft_like.strategies.base import Strategy
from lightrft_like.strategies.ddp import Replicated
from lightrft_like.strategies.memory import Footprint
from lightrft_like.strategies.placement import memory_of

log = logging.getLogger(__name__)
_MODEL_SHARE = 0.5  # of a rank's memory; the rest is for activations and the rollout's cache


def make_strategy(config: StrategyConfig, precision: str, world: World, footprint: Footprint | None = None) -> Strategy:
    """Without a `footprint`, `auto` does not shard."""
    for key in ("sequence_parallel", "shard_ranks"):
        if world.size % (getattr(config, key) or 1):
            raise UserError(f"strategy.{key}: {getattr(config, key)} does not divide the job's {world.size} rank(s)")
    dtype, name, reason = compute_dtype(precision, world.device), config.name, ""
    if name == "auto":
        name = "ddp"
        if footprint and world.size > 1:
            need, have = (
                footprint.bytes_per_rank("ddp", 1, dtype.itemsize),
                min(world.gather(memory_of(world.device)[1])),
            )
            name = "ddp" if need <= _MODEL_SHARE * have else "fsdp"
            reason = f", because whole models would take {need / 2**30:.1f} of each rank's {have / 2**30:.0f} GB"
    log.info("Strategy %s on %d %s rank(s) in %s%s.", name, world.size, world.device.type, str(dtype)[6:], reason)
    if name == "ddp":
        return Replicated(config, world, dtype)
    from lightrft_like.strategies.fsdp import FullySharded
    from lightrft_like.strategies.zero import Zero

    require_process_group(world.device)
    return (FullySharded if name == "fsdp" else Zero)(config, world, dtype)


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        # Without AMX, a CPU multiplies bf16 matrices more slowly than fp32 ones.
        cuda = device.type == "cuda"
        fast = torch.cuda.is_bf16_supported(including_emulation=False) if cuda else torch.cpu._is_amx_tile_supported()
        precision = "bf16" if fast else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32
