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
    groups: dict[float, list[Tensor]] = {}
    for tensor, is_matrix in tensors:
        groups.setdefault(config.weight_decay * is_matrix, []).append(tensor)
    settings = [{"params": members, "weight_decay": decay} for decay, members in groups.items()]
    if config.optimizer == "adamw_8bit":
        return import_extra("bitsandbytes", "optim.optimizer", "quantize").optim.AdamW8bit(settings, betas=config.betas)
    return torch.optim.AdamW(settings, betas=config.betas, fused=True)


def set_rate(optimizer: Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate


def count_updates(optimizer: Optimizer) -> Tensor:
    return torch.tensor(int(next(iter(optimizer.state.values()))["step"]))


def set_updates(optimizer: Optimizer, count: int) -> None:
    for state in optimizer.state.values():
        state["step"] = state["step"].fill_(count) if isinstance(state["step"], Tensor) else count


def raw_state(optimizer: Optimizer) -> Iterator[tuple[str, Any]]:
    """The optimizer's own tensors, in an order that holds only for the same strategy and number of ranks."""
    for index, state in enumerate(optimizer.state.values()):
        for key, value in state.items():
            if isinstance(value, Tensor):
                yield f"{index}.{key}", value
