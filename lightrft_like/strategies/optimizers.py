"""AdamW in 32 or 8 bits, over whichever tensors a strategy holds on this rank."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightrft_like.config import OptimConfig
from lightrft_like.errors import import_extra

MOMENTS = ("exp_avg", "exp_avg_sq")


def make_optimizer(tensors: Iterable[tuple[Tensor, bool]], config: OptimConfig) -> Optimizer:
    """Each tensor comes with whether it is a matrix; biases and norms do not decay."""
    by_decay: dict[float, list[Tensor]] = {}
    for tensor, is_matrix in tensors:
        decay = config.weight_decay if is_matrix else 0.0
        by_decay.setdefault(decay, []).append(tensor)
    groups = [{"params": members, "weight_decay": decay} for decay, members in by_decay.items()]
    if config.optimizer == "adamw_8bit":
        bitsandbytes = import_extra("bitsandbytes", "optim.optimizer", "quantize")
        return bitsandbytes.optim.AdamW8bit(groups, betas=config.betas)
    return torch.optim.AdamW(groups, betas=config.betas, fused=True)


def set_rate(optimizer: Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate


def count_updates(optimizer: Optimizer) -> Tensor:
    """Adam's step count, which is the same for all tensors."""
    first_state = next(iter(optimizer.state.values()))
    return torch.tensor(int(first_state["step"]))


def set_updates(optimizer: Optimizer, count: int) -> None:
    for state in optimizer.state.values():
        if isinstance(state["step"], Tensor):
            state["step"].fill_(count)
        else:  # bitsandbytes keeps an int
            state["step"] = count


def raw_state(optimizer: Optimizer) -> Iterator[tuple[str, Any]]:
    """The optimizer's own tensors, in an order that holds only for the same strategy and number of ranks."""
    for index, state in enumerate(optimizer.state.values()):
        for key, value in state.items():
            if isinstance(value, Tensor):
                yield f"{index}.{key}", value
