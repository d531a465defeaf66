"""Ranks, and the few collectives that other packages call.

- world.py has `World`: this rank, its device, and collectives on Python objects.
- stopping.py explains how all ranks stop together after a signal or a failure.
- watchdog.py and watchdog_process.py name a rank that is stuck.
- sequence.py has the collectives of sequence parallelism.
"""

from lightrft_like.distributed.sequence import SequenceGroup
from lightrft_like.distributed.world import World, join, require_process_group

__all__ = ["SequenceGroup", "World", "join", "require_process_group"]
