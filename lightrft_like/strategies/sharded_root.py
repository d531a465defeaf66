"""The root module of a model under FSDP or DeepSpeed.

The decoder's layers are sharded one by one. Everything else (embeddings, head, vision and audio towers) belongs to the
root, and is gathered once per micro-batch. So every rank runs the same collectives whatever media it has, and a rank
with only text needs no dummy image.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn


def split_layers(module: Any) -> tuple[list[nn.Module], list[nn.Module]]:
    """The layers that are sharded one by one, and all other modules, which belong to the root."""
    backbone = module.backbone
    # A tower runs only on ranks with media. A text model's encoder always runs, so its layers can be sharded too.
    always_run = set((backbone.decoder if backbone.multimodal else backbone.model).modules())
    uses = Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
    layers: list[nn.Module] = []
    inside_layers: set[nn.Module] = set()
    for layer in backbone.layers:
        # Sharded on its own, a layer that shares a weight with another (as in Zamba) would get a separate copy of it.
        shares_weights = any(uses[parameter] > 1 for parameter in layer.parameters())
        if layer in always_run and layer not in inside_layers and not shares_weights:
            layers.append(layer)
            inside_layers.update(layer.modules())
    return layers, [part for part in module.modules() if part not in inside_layers]


class ShardedRoot(nn.Module):
    """Calls the model, but starts without children: each strategy registers on it what its back end should see."""

    def __init__(self, module: Any, autocast: Callable[[], AbstractContextManager[Any]]) -> None:
        super().__init__()
        self._call_model = module.__call__  # assigning the module itself would register it
        self._autocast = autocast
        _, self._root_modules = split_layers(module)
        module.backbone.model.get_input_embeddings().register_forward_hook(_require_grad)

    def root_parameters(self) -> list[Tensor]:
        """The parameters outside the sharded layers, each once."""
        parameters = (parameter for part in self._root_modules for parameter in part.parameters(recurse=False))
        return list(dict.fromkeys(parameters))

    def forward(self, get_arguments: Callable[[], tuple[Any, ...]]) -> Any:
        """The arguments come in a closure, because the back ends search and copy any container that they are given."""
        zero = _ZeroGradients.apply(*(parameter for parameter in self.root_parameters() if parameter.requires_grad))
        with self._autocast():
            output = self._call_model(*get_arguments())
        return output + zero if isinstance(output, Tensor) else tuple(part + zero for part in output)


def _require_grad(_module: nn.Module, _ids: Any, embeddings: Tensor) -> Tensor:
    """Makes the first layer's input need a gradient on every rank.

    Under LoRA it would need one only on ranks with media. The back ends would then reduce that layer's gradients at
    different moments on different ranks.
    """
    return embeddings if embeddings.requires_grad else embeddings + embeddings.new_zeros((), requires_grad=True)


class _ZeroGradients(torch.autograd.Function):
    """Returns 0, and gives each parameter a gradient of zeros, so that unused ones take part in the reduction too.

    It runs first in the forward pass, and so last in the backward pass. These parameters' gradients therefore become
    ready in the same order on every rank.
    """

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.shapes_and_zeros = [(parameter.shape, parameter.new_zeros(())) for parameter in parameters]
        return parameters[0].new_zeros((), dtype=torch.float32) if parameters else torch.zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, ...]:
        return tuple(zero.expand(shape) for shape, zero in ctx.shapes_and_zeros)
