"""Replaying a decoding step as a CUDA graph: launching its thousand kernels one by one takes longer than they run."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from lightrft_like.errors import first_line

log = logging.getLogger(__name__)
Step = Callable[[], None]


class Recorder:
    """It gives up for good on a model that makes the host wait within a step, as many mixtures of experts do."""

    def __init__(self, device: torch.device) -> None:
        self.usable = device.type == "cuda"

    def record(self, step: Step) -> Step:
        """`step` has run once already. This runs it once more, and returns what repeats it."""
        try:
            with self._waiting_refused():
                step()
        except RuntimeError as error:
            log.info("Decoding runs without CUDA graphs: %s", first_line(error))
            self.usable = False
            step()  # a fault of another kind is raised again here
            return step
        return self._captured(step)

    @contextmanager
    def _waiting_refused(self) -> Iterator[None]:
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)

    def _captured(self, step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL's watchdog makes calls of its own
            step()
        return graph.replay
