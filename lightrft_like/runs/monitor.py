"""Updates the report and the trackers during a run. Once they have started, no failure of theirs stops it."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lightrft_like.errors import first_line, require_extra
from lightrft_like.runs.files import Record, read_records
from lightrft_like.runs.report.history import numbers
from lightrft_like.runs.report.page import Run, write_report
from lightrft_like.runs.trackers import TRACKERS, Tracker

log = logging.getLogger(__name__)
_LEAST_SECONDS = 5  # between two writes of the report
_SHARE = 0.01  # of the run's time that those writes may take


class Monitor:
    """Only the rank that calls `begin` does anything."""

    def __init__(self, folder: Path, trackers: Sequence[str]) -> None:
        for name in trackers:
            require_extra(name, "run.trackers", name)
        self.folder = folder
        self.tracker_names = trackers
        self.page = folder / "report.html"
        self.run: Run | None = None
        self.trackers: dict[str, Tracker] = {}
        self._next_write = 0.0  # on the monotonic clock
        self._warned_of: set[str] = set()

    def begin(self, resumed: bool) -> None:
        self.run = Run(self.folder, self.folder.resolve().name)
        for name in dict.fromkeys(self.tracker_names):
            self.trackers[name] = TRACKERS[name](self.folder, resumed)
        if self.trackers:
            for record in read_records(self.folder / "metrics.jsonl"):
                self._track(record)

    def add(self, record: Record) -> None:
        if self.run:
            self.run.add(record)
            self._track(record)
            if time.monotonic() >= self._next_write:
                self._write(self.run)

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self.run:
            self._write(self.run)
        for name, tracker in self.trackers.items():
            with self._warn_on_failure(name):
                tracker.close(failed=error_type is not None)

    def _track(self, record: Record) -> None:
        for name, tracker in self.trackers.items():
            with self._warn_on_failure(name):
                tracker.log(record["step"], numbers(record))

    def _write(self, run: Run) -> None:
        start = time.monotonic()
        with self._warn_on_failure(self.page.name):
            write_report([run], self.page)
        self._next_write = start + max(_LEAST_SECONDS, (time.monotonic() - start) / _SHARE)

    @contextmanager
    def _warn_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if name not in self._warned_of:
                log.warning("Could not write to %s, which leaves training alone: %s", name, first_line(error))
            self._warned_of.add(name)
