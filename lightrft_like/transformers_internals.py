"""Every use of transformers' private names. `tests/test_transformers_internals.py` tests each function."""

from typing import Any

from torch import Tensor
from transformers.utils import cached_file


def attention_implementation(config: Any) -> str:
    """The name of the attention function that the layers with this configuration call."""
    return config._attn_implementation


def set_attention_implementation(config: Any, name: str) -> None:
    """The model's public method would only warn, and change nothing, if it doubts that the model can switch.

    We switch regardless, and compare the result with the stock forward pass.
    """
    config._attn_implementation = name


def model_from_config(model_class: Any, config: Any, trust_remote_code: bool, **options: Any) -> Any:
    """A model with new weights. Only the Auto classes have a public method for that."""
    if hasattr(model_class, "from_config"):
        return model_class.from_config(config, trust_remote_code=trust_remote_code, **options)
    return model_class._from_config(config, **options)


def optional_file(model_path: str, name: str) -> str | None:
    """The local path of a file in a model's folder or hub repository, or None if there is no such file."""
    return cached_file(model_path, name, _raise_exceptions_for_missing_entries=False)


def checkpoint_layout(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some of a model's tensors, with the names and layouts that its architecture's checkpoints have.

    transformers records the conversions that it made while loading, but only rank 0 has loaded a checkpoint. That
    record is put aside, so that all ranks use the architecture's usual conversions.
    """
    from transformers.core_model_loading import revert_weight_conversion  # slow to import

    recorded = getattr(model, "_weight_conversions", None)
    model._weight_conversions = None
    try:
        return revert_weight_conversion(model, tensors)
    finally:
        model._weight_conversions = recorded
