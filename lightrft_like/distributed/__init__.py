"""Ranks, and the few collectives that other packages call."""

from lightrft_like.distributed.world import World, join

__all__ = ["World", "join"]
