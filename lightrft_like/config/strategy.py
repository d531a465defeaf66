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
    """Ulysses: this many ranks share each row of tokens."""
    max_tokens_per_batch: PositiveInt | None = None
    """Tokens per forward pass and rank. Default: 1,536 on a CPU, what fits on a GPU, more for long prompts."""
    timeout_minutes: PositiveFloat = 120
    """How long a rank waits for the others."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        owners = {"zero_stage": ["deepspeed"], "shard_ranks": ["fsdp"], "offload": ["fsdp", "deepspeed"]}
        self.refuse_unused([key for key, names in owners.items() if self.name not in names], f"under '{self.name}'")
        if (self.name, self.offload) == ("fsdp", "optimizer"):
            raise ValueError("offload: fsdp offloads weights and optimizer state together, so choose 'all'")
        if self.offload == "all" and self.zero_stage < 3:
            raise ValueError("offload: only zero_stage 3 can offload the weights; choose 'optimizer'")
        return self

    @property
    def shards_weights(self) -> bool:
        return self.name == "fsdp" or (self.name == "deepspeed" and self.zero_stage == 3)
