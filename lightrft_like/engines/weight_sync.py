"""Weight sync: sending the trainer's current weights to an engine that has its own copy of the model.

Before each rollout, the engine's `awake` reads `stream_weights`, which does this for one decoder layer at a time:

1. It gathers the layer's shards from all ranks (`Runner.unsharded`), so that no rank holds the whole model twice.
2. It merges LoRA adapters into copies of the weights, and casts those to the compute dtype.
3. It gives the tensors the names and layouts of a checkpoint, which every engine's weight loader understands.

The receiving ends are `_load_weights` in vllm/engine.py and sglang/engine.py, and `SimpleEngine.load_weights`.
weight_sync_check.py checks the first sync. The native engine needs none, since it runs the trainer's own modules.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from lightrft_like import torch_internals
from lightrft_like.errors import UserError
from lightrft_like.models.hooks import attribute_set
from lightrft_like.models.lora import adapted_tied_layers
from lightrft_like.strategies import Runner

NamedTensor = tuple[str, Tensor]
_MODEL_PREFIX = "backbone.model."  # where the transformers model sits in an actor
# Tensors that are synced together, since transformers may fuse or split any of them when it converts their layout.
_SYNC_UNIT = re.compile(
    r"""
    .*?\.\d+(?=\.)                                                    # a numbered layer, with all below it
    | .*?(?=\.(base_layer|lora_\w+|modules_to_save|original_module)\.)  # or else a module that peft has wrapped
    | .*(?=\.)                                                        # or else the tensor's own module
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
    # Only rank 0 has read a checkpoint. Without its record of that, all ranks take the architecture's usual names.
    stock._weight_conversions = getattr(stock, "_weight_conversions", None)
    for names in _sync_units(module):
        with model.unsharded(names) as gathered:
            tensors = dict(_plain(gathered, names, dtype))
        with attribute_set(stock, "_weight_conversions", None):
            converted = revert_weight_conversion(stock, tensors)
        for name, tensor in converted.items():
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


def _plain(module: Any, names: list[str], dtype: torch.dtype) -> Iterator[NamedTensor]:
    """The tensors as the model without peft would have them."""
    for name in names:
        owner, _, leaf = name.rpartition(".")
        if re.search(r"\.(lora_\w+|original_module)\.", name):
            continue
        tensor = getattr(module.get_submodule(owner), leaf)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if hasattr(tensor, "quant_state"):
            from bitsandbytes.functional import dequantize_4bit

            tensor = dequantize_4bit(tensor.data, tensor.quant_state).float()
            if owner.endswith(".base_layer"):
                tensor += module.get_submodule(owner.removesuffix(".base_layer")).get_delta_weight("default")
        elif owner.endswith(".base_layer") and leaf != "bias":
            layer = copy.deepcopy(module.get_submodule(owner.partition(".base_layer")[0])).float()
            while hasattr(layer, "base_layer"):  # fused experts have a wrapper for each of their tensors
                layer.merge()
                layer = layer.base_layer
            tensor = getattr(layer, leaf)
        plain = re.sub(r"\.(base_layer|modules_to_save\.default)(?=\.)", "", name).removeprefix(_MODEL_PREFIX)
        yield plain, tensor.detach().to(dtype) if is_parameter else tensor.detach()
