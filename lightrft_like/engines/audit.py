"""Showing that a weight update reaches every parameter of an engine's model, and every part of a fused one."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor, nn

_DERIVED = re.compile(r"(weight|input|prob|\b[qkv])_(global_)?scale")


def _audited(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Quantised weights and their scales are derived by the engine, not delivered."""
    for name, parameter in model.named_parameters():
        if parameter.dtype in (torch.float32, torch.bfloat16) and not _DERIVED.search(name):
            yield name, parameter.data


@torch.inference_mode()
def spoil(model: nn.Module) -> None:
    for _, tensor in _audited(model):
        tensor.fill_(torch.nan)


def still_spoilt(model: nn.Module) -> list[str]:
    return [name for name, tensor in _audited(model) if tensor.isnan().any()]
