"""The root module of a sharded model.

The decoder's layers are sharded one by one. Everything else (embeddings, head, towers) is one unit, gathered once
per micro-batch. So the collectives are the same on every rank, whatever media each has, with no dummy image.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn


def split_units(module: Any) -> tuple[list[nn.Module], list[nn.Module]]:
    """The decoder's layers, and all modules outside them."""
    layers: list[nn.Module] = []
    inside: set[nn.Module] = set()
    backbone = module.backbone
    decoder = set((backbone.decoder if backbone.multimodal else backbone.model).modules())  # a text encoder always runs
    uses = Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
    for layer in module.backbone.layers:
        # A layer that shares a weight with another (Zamba) would get a copy of its own.
        if layer in decoder and layer not in inside and all(uses[p] == 1 for p in layer.parameters()):
            layers.append(layer)
            inside.update(layer.modules())
    return layers, [part for part in module.modules() if part not in inside]


class Shell(nn.Module):
    """A strategy registers on it whatever its back end should see."""

    def __init__(self, module: Any, autocast: Callable[[], AbstractContextManager[Any]]) -> None:
        super().__init__()
        self._call, self._autocast, self._rest = module.__call__, autocast, split_units(module)[1]
        module.backbone.model.get_input_embeddings().register_forward_hook(_tracked)

    def rest(self) -> list[Tensor]:
        return list(dict.fromkeys(p for part in self._rest for p in part.parameters(recurse=False)))

    def forward(self, call: Callable[[], tuple[Any, ...]]) -> Any:
        """The arguments come in a closure, because back ends search and copy any container that they are given."""
        zero = _Touch.apply(*(parameter for parameter in self.rest() if parameter.requires_grad))
        with self._autocast():
            output = self._call(*call())
        return output + zero if isinstance(output, Tensor) else tuple(part + zero for part in output)


def _tracked(_module: nn.Module, _ids: Any, embeddings: Tensor) -> Tensor:
    """Under LoRA, the first layer's input would need a gradient only on ranks with media. The back ends would then
    reduce that layer's gradients at different moments on different ranks."""
    return embeddings if embeddings.requires_grad else embeddings + embeddings.new_zeros((), requires_grad=True)


class _Touch(torch.autograd.Function):
    """Gives each parameter a gradient, used or not. Being first in the forward pass it is last in the backward one,
    so these gradients also complete in the same order on every rank."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.likes = [(parameter.shape, parameter.new_zeros(())) for parameter in parameters]
        return parameters[0].new_zeros((), dtype=torch.float32) if parameters else torch.zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, ...]:
        return tuple(zero.expand(shape) for shape, zero in ctx.likes)
