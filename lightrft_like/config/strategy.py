"""The strategy section: how models are sharded over the ranks."""

from typing import Literal, Self

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from lightrft_like.config.base import Section


class StrategyConfig(Section):
    name: Literal["auto", "ddp", "fsdp", "deepspeed"] = "auto"
    """`auto` is `ddp` if whole models fit in half of a rank's memory, and otherwise `fsdp`."""
    zero_stage: int = Field(default=3, ge=1, le=3)
    """For `deepspeed`: shard the optimizer state (1), the gradients too (2), and the weights too (3)."""
    shard_ranks: PositiveInt | None = None
    """For `fsdp`: shard within groups of this many ranks, such as a node, and replicate across them."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """Keep the optimizer state (`deepspeed`), or the weights as well (`fsdp`, ZeRO-3), in host memory."""
    offload_reference: bool = False
    """Keep the reference model in host memory between its passes."""
    sequence_parallel: PositiveInt = 1
    """Ulysses sequence parallelism: each sequence is split over this many ranks."""
    max_tokens_per_batch: PositiveInt | None = None
    """Tokens in a micro-batch, on each rank. Default: 1,536 on a CPU, what fits on a GPU, more for long prompts."""
    timeout_minutes: PositiveFloat = 120
    """How long a rank waits for the others."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        reason = f"under '{self.name}'"
        if self.name != "deepspeed":
            self.refuse_unused(["zero_stage"], reason)
        if self.name != "fsdp":
            self.refuse_unused(["shard_ranks"], reason)
        if self.name not in ("fsdp", "deepspeed"):
            self.refuse_unused(["offload"], reason)
        if self.name == "fsdp" and self.offload == "optimizer":
            raise ValueError("offload: fsdp offloads weights and optimizer state together, so choose 'all'")
        if self.offload == "all" and self.zero_stage < 3:
            raise ValueError("offload: only zero_stage 3 can offload the weights; choose 'optimizer'")
        return self

    @property
    def shards_weights(self) -> bool:
        return self.name == "fsdp" or (self.name == "deepspeed" and self.zero_stage == 3)
