"""Faster projections for decoding on a CPU.

With few rows, a matrix product spends much of its time rearranging the weights for the kernel. They stay the same
throughout a rollout, so oneDNN can do that once. The copy fits in the memory that the gradients have given up.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lightrft_like.models.hooks import forward_replaced

_MIN_WEIGHTS = 2**16  # below this, the call costs more than it saves
_MAX_ROWS = 256  # above this, as in a prefill, the ordinary product is faster


@contextmanager
def packed_projections(modules: list[nn.Module], rows: int) -> Iterator[None]:
    with ExitStack() as stack:
        for module in modules:
            weight = module.weight if type(module) in (nn.Linear, Conv1D) else None
            if isinstance(weight, Tensor) and weight.dtype == torch.float32 and weight.numel() >= _MIN_WEIGHTS:
                weight = weight.T.contiguous() if isinstance(module, Conv1D) else weight
                stack.enter_context(forward_replaced(module, _packed(module, weight.detach(), rows)))
        yield


def _packed(module: nn.Module, weight: Tensor, rows: int) -> Callable[[Tensor], Tensor]:
    packed, ordinary = torch.ops.mkldnn._reorder_linear_weight(weight, rows), module.forward
    product, bias, limit = torch.ops.mkldnn._linear_pointwise.default, module.bias, _MAX_ROWS * weight.shape[1]

    def forward(states: Tensor) -> Tensor:
        return product(states, packed, bias, "none", [], "") if 0 < states.numel() <= limit else ordinary(states)

    return forward
