"""Faster projections for decoding on a CPU.

With few rows, a matrix product spends much of its time rearranging the weights for the kernel. They stay the same
throughout a rollout, so that is done once. The copy fits in the memory that the gradients have given up.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lightrft_like import kernels
from lightrft_like.models.hooks import forward_replaced

_MIN_WEIGHTS = 2**16  # below this, the call costs more than it saves
_MAX_ROWS = 256  # above this, as in a prefill, the ordinary product is faster


@contextmanager
def packed_projections(modules: list[nn.Module]) -> Iterator[None]:
    """`modules` has each module before its parts."""
    covered: set[nn.Module] = set()
    with ExitStack() as stack:
        for module in modules:
            if module not in covered and (weight := _weight_of(module)) is not None:
                covered.update(module.modules())
                stack.enter_context(forward_replaced(module, _packed(module, weight)))
        yield


@torch.no_grad()
def _weight_of(module: Any) -> Tensor | None:
    """[outputs, inputs], with a plain LoRA adapter added in."""
    adapted = hasattr(module, "lora_A") and not (module.lora_variant or any(module.lora_bias.values()))
    base = module.base_layer if adapted else module
    if (
        type(base) not in (nn.Linear, Conv1D)
        or base.weight.dtype != torch.float32
        or base.weight.numel() < _MIN_WEIGHTS
    ):
        return None
    weight = sum(map(module.get_delta_weight, module.active_adapters) if adapted else (), base.weight.detach())
    return weight.T if isinstance(base, Conv1D) else weight


def _packed(module: Any, weight: Tensor) -> Callable[[Tensor], Tensor]:
    project, ordinary, bias = kernels.products.Projection(weight), module.forward, module.bias
    limit = _MAX_ROWS * weight.shape[1]

    def forward(states: Tensor) -> Tensor:
        if states.numel() > limit or torch.is_grad_enabled():
            return ordinary(states)
        return project(states) if bias is None else project(states).add_(bias)

    return forward
