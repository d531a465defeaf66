"""Every use of a private name of torch. tests/test_library_internals.py checks each."""

from typing import Any

import torch
from torch import Tensor, nn


def cpu_has_amx() -> bool:
    """Whether the CPU has matrix instructions for bf16.

    The public `torch.cpu.get_capabilities` is new, and has not been tried with the oldest torch that we support.
    """
    return torch.cpu._is_amx_tile_supported()


def persistent_buffer_names(module: nn.Module) -> list[str]:
    """The buffers that a checkpoint holds. `state_dict` would tell too, but it runs the sharding back ends' hooks."""
    names = []
    for name, _ in module.named_buffers():
        owner, _, attribute = name.rpartition(".")
        if attribute not in module.get_submodule(owner)._non_persistent_buffers_set:
            names.append(name)
    return names


def dtensor_like(parameter: Any, shard: Tensor) -> Tensor:
    """A DTensor that is sharded like `parameter`, and shares its memory with `shard`.

    The public `DTensor.from_local` copies an offloaded shard to the mesh's device, but checkpoints load in place.
    """
    from torch.distributed.tensor import DTensor

    return DTensor(shard, parameter._spec, requires_grad=False)
