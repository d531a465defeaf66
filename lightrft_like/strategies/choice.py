"""Which strategy and precision a job gets."""

import torch

from lightrft_like.config import StrategyConfig
from lightrft_like.distributed import World
from lightrft_like.strategies.base import Strategy
from lightrft_like.strategies.ddp import Replicated


def make_strategy(config: StrategyConfig, precision: str, world: World) -> Strategy:
    return Replicated(config, world, compute_dtype(precision, world.device))


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        # Without AMX, a CPU multiplies bf16 matrices more slowly than fp32 ones.
        cuda = device.type == "cuda"
        fast = torch.cuda.is_bf16_supported(including_emulation=False) if cuda else torch.cpu._is_amx_tile_supported()
        precision = "bf16" if fast else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32
