"""Faster linear layers for decoding on a CPU.

With few rows, a matrix product spends much of its time rearranging ("packing") the weights for its kernel. They stay
the same throughout a rollout, so that is done once. The copy fits in the memory that the gradients have given up.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lightrft_like import kernels
from lightrft_like.models.hooks import forward_replaced
from lightrft_like.peft_internals import base_layer, has_plain_lora, lora_delta

_MIN_WEIGHTS = 2**16  # below this, the call costs more than it saves
_MAX_ROWS = 256  # above this, as in a prefill, the ordinary product is faster


@contextmanager
def packed_linear_layers(modules: list[nn.Module]) -> Iterator[None]:
    """`modules` lists each module before its submodules, so that a LoRA layer is packed as a whole."""
    covered: set[nn.Module] = set()
    with ExitStack() as stack:
        for module in modules:
            weight = None if module in covered else _weight_to_pack(module)
            if weight is not None:
                covered.update(module.modules())
                stack.enter_context(forward_replaced(module, _packed_forward(module, weight)))
        yield


@torch.no_grad()
def _weight_to_pack(module: Any) -> Tensor | None:
    """[outputs, inputs], with a plain LoRA adapter merged in. None unless it is a large fp32 linear layer."""
    adapted = has_plain_lora(module)
    linear = base_layer(module) if adapted else module
    if type(linear) not in (nn.Linear, Conv1D):  # a subclass, such as a quantised layer, computes something else
        return None
    weight = linear.weight.detach()
    if weight.dtype != torch.float32 or weight.numel() < _MIN_WEIGHTS:
        return None
    if adapted:
        weight = weight + lora_delta(module)
    return weight.T if isinstance(linear, Conv1D) else weight  # GPT-2's Conv1D stores [inputs, outputs]


def _packed_forward(module: Any, weight: Tensor) -> Callable[[Tensor], Tensor]:
    packed = kernels.packed_linear(weight)
    stock = module.forward
    bias = module.bias
    max_elements = _MAX_ROWS * weight.shape[1]

    def forward(states: Tensor) -> Tensor:
        if states.numel() > max_elements or torch.is_grad_enabled():
            return stock(states)
        return packed(states) if bias is None else packed(states).add_(bias)

    return forward
