"""Replaying a decode step as a CUDA graph: launching its thousand kernels one by one takes longer than they run."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from lightrft_like.errors import first_line

log = logging.getLogger(__name__)
Step = Callable[[], None]


class GraphRecorder:
    """A graph cannot hold a host sync. If a model has one, as many mixtures of experts do, graphs stay off for good."""

    def __init__(self, device: torch.device) -> None:
        self.usable = device.type == "cuda"

    def record(self, step: Step) -> Step:
        """Runs `step` once, and returns a function that repeats it. The caller has already run it as a warm-up."""
        try:
            with self._host_syncs_refused():
                step()
        except RuntimeError as error:
            log.info("Decoding runs without CUDA graphs: %s", first_line(error))
            self.usable = False
            step()  # an error that was no host sync is raised again here
            return step
        return self._capture(step)

    @contextmanager
    def _host_syncs_refused(self) -> Iterator[None]:
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)

    def _capture(self, step: Step) -> Step:
        """Capturing records the kernels without running them."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL's watchdog makes calls of its own
            step()
        return graph.replay
