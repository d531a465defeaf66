"""Gives `torchrun -m lightrft_like` time to save.

After a signal, torchrun waits 30 seconds for its workers and then kills them, which is too short to save a large
model. Only torchrun's own process can change that. It loads the entry points of the group `torchrun.handlers` before
it reads its settings, so pyproject.toml names this module there.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_SHUTDOWN_SECONDS = 600


def rendezvous_handler() -> Callable[..., Any]:
    """torch expects a rendezvous back end from such an entry point, and gets its own default one."""
    from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import create_rdzv_handler

    launches_us = any(Path(word).name in ("lightrft_like", "lightrft-like") for word in sys.argv[1:])
    if launches_us:  # other jobs in the same Python environment keep torch's default
        os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_SHUTDOWN_SECONDS))
    return create_rdzv_handler
