"""Checks that a weight sync reaches every parameter of vLLM's or SGLang's model, and every part of a fused one.

The parameters are filled with NaN before the first sync, so any NaN that is left marks a weight that never arrived.
SGLang's own processes import this module, so it imports nothing of the trainer.
"""

import re
from collections.abc import Iterator

import torch
from torch import Tensor, nn

_QUANTIZATION_SCALE = re.compile(r"(weight|input|prob|\b[qkv])_(global_)?scale")


def _synced_parameters(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Leaves out quantised weights and their scales, which the engine computes itself."""
    for name, parameter in model.named_parameters():
        if parameter.dtype in (torch.float32, torch.bfloat16) and not _QUANTIZATION_SCALE.search(name):
            yield name, parameter.data


@torch.inference_mode()
def fill_with_nan(model: nn.Module) -> None:
    for _, tensor in _synced_parameters(model):
        tensor.fill_(torch.nan)


def parameters_with_nan(model: nn.Module) -> list[str]:
    return [name for name, tensor in _synced_parameters(model) if tensor.isnan().any()]
