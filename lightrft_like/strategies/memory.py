"""The memory that a job's models take per rank, before activations and the rollout's cache."""

from dataclasses import dataclass

_MOMENT_BYTES = {"adamw": 8, "adamw_8bit": 2}


@dataclass(frozen=True)
class Footprint:
    """Parameter counts over all of a job's models."""

    trained: int
    frozen: int
    optimizer: str = "adamw"

    def bytes_per_rank(self, strategy: str, ranks: int, compute_bytes: int) -> float:
        """Weights, gradients and optimizer state. `strategy` is ddp, fsdp, zero1, zero2 or zero3."""
        moments = _MOMENT_BYTES[self.optimizer]
        low = compute_bytes if compute_bytes < 4 else 0  # in fp32, stage 3's masters are its weights
        whole, sharded = {
            "ddp": (4 + 4 + moments, 0),
            "fsdp": (0, 4 + 4 + moments),
            "zero1": (4 + 4, 4 + moments),
            "zero2": (compute_bytes, 4 + 4 + moments),
            "zero3": (0, low + 4 + 4 + moments),
        }[strategy]
        frozen = self.frozen * (4 if strategy == "zero1" else compute_bytes) / (1 if strategy == "ddp" else ranks)
        return self.trained * (whole + sharded / ranks) + frozen
