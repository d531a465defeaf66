"""Weight sync: sending the trainer's current weights to an engine that has its own copy of the model.

Before each sampling phase, the engine's `awake` reads `stream_weights`, which does this for one layer at a time:

1. It gathers the layer's shards from all ranks (`Runner.unsharded`), so that no rank holds the whole model twice.
2. It merges LoRA adapters into copies of the weights, and casts those to the compute dtype.
3. It gives the tensors the names and layouts of a checkpoint, which every engine's weight loader understands.

The receiving ends are `_load_weights` in vllm/engine.py and sglang/engine.py, and `SimpleEngine.load_weights`.
weight_sync_check.py checks the first sync. The native engine needs none, since it runs the trainer's own modules.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from lightrft_like import peft_internals, torch_internals, transformers_internals
from lightrft_like.errors import UserError
from lightrft_like.models.lora import adapted_tied_layers
from lightrft_like.strategies import Runner

NamedTensor = tuple[str, Tensor]
_MODEL_PREFIX = "backbone.model."  # where the transformers model sits in an actor
# Tensors that are synced together, since transformers may fuse or split any of them when it converts their layout.
_SYNC_UNIT = re.compile(
    rf"""
    .*?\.\d+(?=\.)                                 # a numbered layer, with all below it
    | .*?(?=\.({peft_internals.WRAPPER_PARTS})\.)  # or else a module that peft has wrapped
    | .*(?=\.)                                     # or else the tensor's own module
    """,
    re.VERBOSE,
)


@torch.no_grad()
def stream_weights(model: Runner) -> Iterator[NamedTensor]:
    """Yields every weight, whole, on this rank's device. It has collectives, so all ranks must read it to the end."""
    module = model.module
    dtype = model.strategy.dtype
    stock = module.backbone.model
    if adapted_tied_layers(stock):
        raise UserError(
            "rollout.engine: this engine ties the model's input and output embeddings, so it cannot sample with an "
            "adapter on one of them; use `native`"
        )
    # Only the thinker of an Omni model is loaded, and its checkpoint has that part under a prefix.
    prefix = "thinker." if stock.config.model_type.endswith("_thinker") else ""
    for names in _sync_units(module):
        with model.unsharded(names) as gathered:
            tensors = dict(_merged_tensors(gathered, names, dtype))
        for name, tensor in transformers_internals.checkpoint_layout(stock, tensors).items():
            yield prefix + name, tensor.to(model.strategy.world.device).contiguous()


def buckets(weights: Iterable[NamedTensor], max_bytes: int, max_tensors: int) -> Iterator[list[NamedTensor]]:
    """Groups the weights for sending. A tensor that is larger than `max_bytes` gets a bucket to itself."""
    bucket: list[NamedTensor] = []
    bucket_bytes = 0
    for name, tensor in weights:
        if bucket and (len(bucket) == max_tensors or bucket_bytes + tensor.nbytes > max_bytes):
            yield bucket
            bucket, bucket_bytes = [], 0
        bucket.append((name, tensor))
        bucket_bytes += tensor.nbytes
    if bucket:
        yield bucket


def _sync_units(module: Any) -> Iterable[list[str]]:
    """The names of all tensors that a checkpoint would hold, grouped by `_SYNC_UNIT`."""
    names = [name for name, _ in module.named_parameters()]
    names += torch_internals.persistent_buffer_names(module)
    units = defaultdict(list)
    for name in names:
        unit = _SYNC_UNIT.match(name)
        if unit and name.startswith(_MODEL_PREFIX):
            units[unit[0]].append(name)
    return units.values()


def _merged_tensors(module: Any, names: list[str], dtype: torch.dtype) -> Iterator[NamedTensor]:
    """The tensors as the model without peft would have them."""
    for name in names:
        stock_name = peft_internals.stock_name(name)
        if stock_name is None:
            continue
        tensor = peft_internals.merged_tensor(module, name)
        if isinstance(tensor, torch.nn.Parameter):  # buffers keep their dtype
            tensor = tensor.to(dtype)
        yield stock_name.removeprefix(_MODEL_PREFIX), tensor.detach()
