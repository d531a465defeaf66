"""Getting weights from rank 0, which alone has read them, to where a strategy wants them."""

import copy
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from lightrft_like.distributed import World
from lightrft_like.errors import UserError


def from_rank(source: int, tensor: Tensor, world: World) -> Tensor:
    """Elsewhere than on the source, `tensor` gives only the shape and dtype."""
    if world.rank == source:
        local = tensor.detach().to(world.device).contiguous()
    else:
        local = torch.empty(tensor.shape, dtype=tensor.dtype, device=world.device)
    if world.size > 1:
        dist.broadcast(local, source)
    return local


def place(modules: Iterable[nn.Module], world: World, dtype: torch.dtype | None = None) -> None:
    """Buffers keep their dtype: in bf16, rotary frequencies would be wrong at long positions."""
    placed: dict[Tensor, nn.Parameter] = {}  # so that tied weights stay one tensor
    for module in modules:
        for name, old in list(module.named_parameters(recurse=False)):
            if old.is_floating_point():  # quantised weights are loaded by every rank
                if old not in placed:
                    placed[old] = nn.Parameter(from_rank(0, old, world).to(dtype or old.dtype), old.requires_grad)
                setattr(module, name, placed[old])
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, from_rank(0, buffer, world))


def local_of(parameter: Any) -> Tensor:
    """This rank's part of a parameter, whichever back end has sharded it."""
    held: Any = getattr(parameter, "ds_tensor", parameter).detach()
    return held.to_local() if isinstance(held, DTensor) else held


def part_of(parameter: Any, whole: Tensor, world: World) -> Tensor:
    """What `local_of` would be if the parameter had the value `whole`."""
    if isinstance(parameter, DTensor):
        return distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None).to_local()
    if hasattr(parameter, "ds_tensor"):
        size = parameter.ds_tensor.ds_numel
        return nn.functional.pad(whole.flatten(), (0, size * world.size - whole.numel())).view(-1, size)[world.rank]
    return whole


def memory_of(device: torch.device) -> tuple[int, int]:
    """This rank's free and total bytes."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device), total
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return total, total


class Twin:
    """A weightless copy of a sharded model, filled for a rollout so that decoding needs no collectives."""

    def __init__(self, module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.bytes = sum(parameter.numel() for parameter in module.parameters()) * dtype.itemsize
        hollow = {id(p): nn.Parameter(self._nothing(), requires_grad=False) for p in module.parameters()}
        self.module: Any = copy.deepcopy(module, hollow)

    def _nothing(self) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device=self.device)

    @contextmanager
    def filled(
        self, source: nn.Module, gather: Callable[[Any], Tensor], names: Collection[str] | None
    ) -> Iterator[Any]:
        if names is None and self.bytes > (free := memory_of(self.device)[0]):
            raise UserError(
                f"rollout.engine: `native` needs a whole copy of the model ({self.bytes / 2**30:.1f} GB) on each rank, "
                f"and {free / 2**30:.1f} GB are free; use vllm or sglang with rollout.tensor_parallel"
            )
        wanted = {name: p for name, p in self.module.named_parameters() if names is None or name in names}
        try:
            with torch.no_grad():
                for name, parameter in wanted.items():
                    parameter.data = gather(source.get_parameter(name))
                for name, buffer in self.module.named_buffers():
                    if names is None or name in names:
                        buffer.data = source.get_buffer(name).to(self.device, copy=True)
            yield self.module
        finally:
            for parameter in wanted.values():
                parameter.data = self._nothing()
