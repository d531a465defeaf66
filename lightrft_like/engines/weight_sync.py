"""A model's current weights as a stream, a layer at a time, under the names that they have in a checkpoint."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from lightrft_like.errors import UserError
from lightrft_like.models.hooks import attribute_set
from lightrft_like.models.lora import adapted_tied_layers
from lightrft_like.strategies import Runner

Named = tuple[str, Tensor]
_ROOT = "backbone.model."
# A layer, with all below it; failing that, a module. Transformers converts names and layouts within such a unit.
_UNIT = re.compile(r".*?\.\d+(?=\.)|.*?(?=\.(base_layer|lora_\w+|modules_to_save|original_module)\.)|.*(?=\.)")


@torch.no_grad()
def stream_weights(model: Runner) -> Iterator[Named]:
    """All ranks go through it together. Adapters are merged into copies, so the trainer's base never changes."""
    module, dtype = model.module, model.strategy.dtype
    stock = module.backbone.model
    if adapted_tied_layers(stock):
        raise UserError(
            "rollout.engine: this engine ties the model's input and output embeddings, so it cannot sample with an "
            "adapter on one of them; use `native`"
        )
    prefix = "thinker." if stock.config.model_type.endswith("_thinker") else ""
    # Only rank 0 has read a checkpoint. Without its record of that, all ranks take the architecture's usual names.
    stock._weight_conversions = getattr(stock, "_weight_conversions", None)
    for names in _units(module):
        with model.unsharded(names) as whole:
            tensors = dict(_plain(whole, names, dtype))
        with attribute_set(stock, "_weight_conversions", None):
            converted = revert_weight_conversion(stock, tensors)
        for name, tensor in converted.items():
            yield prefix + name, tensor.to(model.strategy.world.device).contiguous()


def buckets(weights: Iterable[Named], size: int, count: int) -> Iterator[list[Named]]:
    """Each holds at most `count` tensors, and at most `size` bytes unless it is one tensor."""
    bucket: list[Named] = []
    for name, tensor in weights:
        if bucket and (len(bucket) == count or sum(t.nbytes for _, t in bucket) + tensor.nbytes > size):
            yield bucket
            bucket = []
        bucket.append((name, tensor))
    if bucket:
        yield bucket


def _units(module: Any) -> Iterable[list[str]]:
    names = [name for name, _ in module.named_parameters()]
    for name, _ in module.named_buffers():
        owner, _, leaf = name.rpartition(".")
        if leaf not in module.get_submodule(owner)._non_persistent_buffers_set:
            names.append(name)
    units = defaultdict(list)
    for name in names:
        if (unit := _UNIT.match(name)) and name.startswith(_ROOT):
            units[unit[0]].append(name)
    return units.values()


def _plain(module: Any, names: list[str], dtype: torch.dtype) -> Iterator[Named]:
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
        plain = re.sub(r"\.(base_layer|modules_to_save\.default)(?=\.)", "", name).removeprefix(_ROOT)
        yield plain, tensor.detach().to(dtype) if is_parameter else tensor.detach()
