"""The memory that a job's models take per rank, before activations and the KV cache."""

from dataclasses import dataclass

_FP32_BYTES = 4
_ADAM_BYTES = {"adamw": 8, "adamw_8bit": 2}  # both moments


@dataclass(frozen=True)
class Footprint:
    """Parameter counts over all of a job's models."""

    trained: int
    frozen: int
    optimizer: str = "adamw"

    def bytes_per_rank(self, strategy: str, ranks: int, compute_bytes: int) -> float:
        """Weights, gradients and optimizer state. `strategy` is ddp, fsdp, zero1, zero2 or zero3."""
        weight = master = gradient = _FP32_BYTES
        adam = _ADAM_BYTES[self.optimizer]
        # In fp32, ZeRO-3's compute weights are its master weights.
        zero3_weight = compute_bytes if compute_bytes < _FP32_BYTES else 0
        # Bytes for each trained parameter: on every rank, and divided among the ranks.
        replicated, sharded = {
            "ddp": (weight + gradient + adam, 0),
            "fsdp": (0, weight + gradient + adam),
            "zero1": (weight + gradient, master + adam),
            "zero2": (compute_bytes, master + gradient + adam),
            "zero3": (0, zero3_weight + master + gradient + adam),
        }[strategy]
        frozen_bytes: float = self.frozen * (_FP32_BYTES if strategy == "zero1" else compute_bytes)
        if strategy != "ddp":
            frozen_bytes /= ranks
        return self.trained * (replicated + sharded / ranks) + frozen_bytes
