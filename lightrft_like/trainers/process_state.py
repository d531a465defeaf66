"""What a run changes in its process, put back afterwards, so that a notebook goes on as it was."""

import os
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from lightrft_like.rewards.calling import pause_event_loop
from lightrft_like.trainers.malloc_tuning import freed_memory_kept

# Set for the libraries that read them: DeepSpeed, wandb and the external engines.
_VARIABLES = ("DS_ACCELERATOR", "LOCAL_RANK", "WANDB_", "VLLM_", "SGLANG_", "DO_NOT_TRACK")


@contextmanager
def process_restored() -> Iterator[None]:
    """Restores malloc's settings, the random generators, environment variables and `datasets`' progress bars."""
    with ExitStack() as cleanup:
        cleanup.enter_context(freed_memory_kept())
        cleanup.callback(random.setstate, random.getstate())
        cleanup.callback(np.random.set_state, np.random.get_state())
        cleanup.enter_context(torch.random.fork_rng(devices=range(torch.cuda.device_count())))
        cleanup.callback(_restore_variables, _variables())
        cleanup.callback(pause_event_loop)
        if _datasets_shows_bars():
            cleanup.callback(_show_datasets_bars)
        yield


def _datasets_shows_bars() -> bool:
    """It does not import `datasets`, which would take a second."""
    if datasets := sys.modules.get("datasets"):
        return not datasets.are_progress_bars_disabled()
    return "HF_DATASETS_DISABLE_PROGRESS_BARS" not in os.environ


def _show_datasets_bars() -> None:
    if datasets := sys.modules.get("datasets"):
        datasets.enable_progress_bars()


def _variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}


def _restore_variables(before: dict[str, str]) -> None:
    for name in _variables().keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)
