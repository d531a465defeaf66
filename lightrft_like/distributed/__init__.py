"""Ranks, and the few collectives that other packages call."""

from lightrft_like.distributed.sequence import SequenceGroup
from lightrft_like.distributed.world import World, join, require_process_group

__all__ = ["SequenceGroup", "World", "join", "require_process_group"]
