"""Everything that relies on how peft's layers are built. `tests/test_peft_internals.py` tests each function.

peft is optional, so its layers are recognised by their attributes, not by their classes.
"""

import copy
import re
from typing import Any

import torch
from torch import Tensor

_ADAPTER = "default"  # peft's name for a model's only adapter
# A regular expression for the submodules that a peft layer adds to a parameter's name.
WRAPPER_PARTS = r"base_layer|lora_\w+|modules_to_save|original_module"


def base_layer(module: Any) -> Any:
    """The layer that peft has wrapped, or else the module itself."""
    return getattr(module, "original_module", None) or getattr(module, "base_layer", module)


def has_lora(module: Any) -> bool:
    return hasattr(module, "lora_A")


def has_plain_lora(module: Any) -> bool:
    """Whether the layer computes W x + s B A x: no DoRA or other variant, and no bias in the adapter."""
    return has_lora(module) and not module.lora_variant and not any(module.lora_bias.values())


def is_trained_copy(module: Any) -> bool:
    """Whether peft trains a full copy of this layer (`modules_to_save`). Its `weight` and `bias` are the copy's."""
    return hasattr(module, "modules_to_save")


def lora_factors(layer: Any, states: Tensor) -> tuple[Tensor, Tensor]:
    """For `states` x [tokens, inputs]: s A x [tokens, rank], and B [outputs, rank]."""
    return layer.lora_A[_ADAPTER](states) * layer.scaling[_ADAPTER], layer.lora_B[_ADAPTER].weight


def lora_delta(layer: Any) -> Tensor:
    """s B A, in the shape of the base layer's weight."""
    return layer.get_delta_weight(_ADAPTER)


def stock_name(name: str) -> str | None:
    """A tensor's name in the model without peft. None for an adapter's own tensors, and for a replaced original."""
    if re.search(r"\.(lora_\w+|original_module)\.", name):
        return None
    return re.sub(rf"\.(base_layer|modules_to_save\.{_ADAPTER})(?=\.)", "", name)


def merged_tensor(model: Any, name: str) -> Tensor:
    """The parameter or buffer with this name, dequantised and with its adapter merged in. The model does not change."""
    owner, _, leaf = name.rpartition(".")
    tensor = getattr(model.get_submodule(owner), leaf)
    is_adapted = owner.endswith(".base_layer")
    if hasattr(tensor, "quant_state"):
        from bitsandbytes.functional import dequantize_4bit

        tensor = dequantize_4bit(tensor.data, tensor.quant_state).float()
        if is_adapted:
            tensor += lora_delta(model.get_submodule(owner.removesuffix(".base_layer")))
        return torch.nn.Parameter(tensor, requires_grad=False)
    if not is_adapted or leaf == "bias":
        return tensor
    layer = copy.deepcopy(model.get_submodule(owner.partition(".base_layer")[0])).float()
    while hasattr(layer, "base_layer"):  # fused experts have a wrapper for each of their tensors
        layer.merge()
        layer = layer.base_layer
    return getattr(layer, leaf)
