"""Where weights are: broadcasting them from rank 0, which alone reads the model, and finding a rank's shard."""

import os
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from lightrft_like.distributed import World
from lightrft_like.strategies import deepspeed_internals


def broadcast(tensor: Tensor, source: int, world: World) -> Tensor:
    """The rank `source`'s tensor, on each rank's device. On other ranks, `tensor` gives only the shape and dtype."""
    if world.rank == source:
        local = tensor.detach().to(world.device).contiguous()
    else:
        local = torch.empty(tensor.shape, dtype=tensor.dtype, device=world.device)
    if world.size > 1:
        dist.broadcast(local, source)
    return local


def broadcast_weights(modules: Iterable[nn.Module], world: World, dtype: torch.dtype | None = None) -> None:
    """Gives each module rank 0's parameters and buffers, on this rank's device. It does not recurse into children.

    Only parameters are cast to `dtype`. In bf16, a buffer of rotary frequencies would be wrong at long positions.
    """
    replacements: dict[Tensor, nn.Parameter] = {}  # so that tied weights stay one tensor
    for module in modules:
        for name, old in list(module.named_parameters(recurse=False)):
            if not old.is_floating_point():
                continue  # every rank loads quantised weights itself
            if old not in replacements:
                replacements[old] = nn.Parameter(broadcast(old, 0, world).to(dtype or old.dtype), old.requires_grad)
            setattr(module, name, replacements[old])
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, broadcast(buffer, 0, world))


def local_shard(parameter: Any) -> Tensor:
    """This rank's shard of a parameter under FSDP or ZeRO-3, or else all of it. It shares the parameter's memory."""
    zero3_shard = deepspeed_internals.zero3_shard(parameter)
    tensor = (parameter if zero3_shard is None else zero3_shard).detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def shard_like(parameter: Any, full: Tensor, world: World) -> Tensor:
    """What `local_shard(parameter)` would be if the whole parameter had the value `full`."""
    if isinstance(parameter, DTensor):
        return distribute_tensor(full, parameter.device_mesh, parameter.placements, src_data_rank=None).to_local()
    if deepspeed_internals.zero3_shard(parameter) is not None:
        shard_size = deepspeed_internals.zero3_shard_size(parameter)
        padded = nn.functional.pad(full.flatten(), (0, shard_size * world.size - full.numel()))
        return padded.view(-1, shard_size)[world.rank]
    return full


def memory_of(device: torch.device) -> tuple[int, int]:
    """This rank's free and total bytes. On a CPU, both are its share of the node's memory."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        cached_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return free + cached_by_torch, total
    node_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    share = node_bytes // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return share, share
