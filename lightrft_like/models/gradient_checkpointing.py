"""`model.gradient_checkpointing`: the backward pass recomputes each layer, through `torch.utils.checkpoint`.

Neither ready-made switch fits. transformers' acts only on layers in training mode, which would switch dropout on.
torch's `checkpoint_wrapper` adds a level to every parameter's name, which checkpoints, weight sync and peft go by.
Replacing `forward` keeps the names, and leaves the hooks of FSDP and ZeRO-3 outside the recomputed part.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from lightrft_like.errors import UserError
from lightrft_like.models.backbone import Backbone


def checkpoint_layers(backbone: Backbone) -> None:
    layers = backbone.layers
    if not layers:
        raise UserError("model.gradient_checkpointing: this architecture does not support it")
    for layer in layers:
        layer.forward = partial(_checkpointed, layer.forward)
    backbone.checkpoints_layers = True
    # What stays in memory is each layer's fp32 input, and one layer's activations with their gradients.
    input_bytes = 4 * backbone.model.get_input_embeddings().weight.shape[1] * len(layers)
    backbone.token_bytes = min(backbone.token_bytes, input_bytes + 3 * backbone.token_bytes // len(layers))


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
