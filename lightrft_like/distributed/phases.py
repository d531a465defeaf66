"""The phases of a step, such as sampling and updating: how long each takes, and what to do if it runs out of memory."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lightrft_like.distributed import watchdog
from lightrft_like.errors import TrainingError

_SMALLER_PASS = (
    "lower strategy.max_tokens_per_batch, set model.gradient_checkpointing, or shard with strategy.name fsdp"
)
_SMALLER_ENGINE = "lower rollout.memory_fraction, rollout.cache_gb or strategy.max_tokens_per_batch"
_REMEDIES = {
    "load": "shard with strategy.name fsdp, use more ranks, or set strategy.offload or model.lora_rank",
    "data": "lower the media limits in data.media or model.processor_kwargs",
    "sample": _SMALLER_ENGINE,
    "eval": _SMALLER_ENGINE,
    "reward": "have the reward function work in smaller batches",
}


class PhaseTimer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.seconds: dict[str, float] = {}  # since the last reset, under the metrics' names, such as sample_seconds

    def reset(self) -> None:
        self.seconds = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time the block. If it hangs or runs out of memory, the message names this phase."""
        start = time.perf_counter()
        try:
            with watchdog.activity("phase", f"the {name} phase"):
                yield
        except (MemoryError, RuntimeError) as error:
            if not _is_out_of_memory(error):
                raise
            raise TrainingError(f"out of memory in the {name} phase; {_REMEDIES.get(name, _SMALLER_PASS)}") from error
        if self._device.type == "cuda":
            torch.cuda.synchronize()  # kernels run asynchronously, and would otherwise count in a later phase
        metric = f"{name}_seconds"
        self.seconds[metric] = self.seconds.get(metric, 0.0) + time.perf_counter() - start


def _is_out_of_memory(error: BaseException) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
