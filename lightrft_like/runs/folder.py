"""The output folder, apart from its checkpoints. Rank 0 alone writes to it."""

import fcntl
import os
import time
import uuid
from collections.abc import Collection
from pathlib import Path
from typing import IO

from lightrft_like.config import Config
from lightrft_like.config.resuming import conflicts
from lightrft_like.distributed import World
from lightrft_like.errors import UserError
from lightrft_like.runs import files
from lightrft_like.runs.files import Record, read_records
from lightrft_like.runs.state import earlier_run, holds_run, write_config

_VISIBILITY_SECONDS = 10
_RESULTS = ("model", "model-ema", "adapter", "checkpoints", "trajectories", "metrics.jsonl", "report.html")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics = path / "metrics.jsonl"
        self.trajectories = path / "trajectories"
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        self._lock: IO[str] | None = None

    def claim(self, config: Config) -> None:
        """Lock the folder, and make sure that running here destroys nothing."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = (self.path / ".lock").open("a")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # ends with the process, however that dies
        except BlockingIOError:
            raise UserError(f"run.output_dir: another job is writing to '{self.path}'") from None
        except OSError as error:
            raise UserError(f"run.output_dir: cannot write to '{self.path}': {error.strerror}") from None
        self.check(config)

    def check(self, config: Config) -> None:
        """Refuse a folder with someone else's files, or with a run of another configuration."""
        if not holds_run(self.path):
            if foreign := [name for name in (*_RESULTS, "config.yaml") if (self.path / name).exists()]:
                raise UserError(f"run.output_dir: '{self.path}' holds a '{foreign[0]}' that this run would overwrite")
            return
        earlier = earlier_run(self.path)
        if earlier and (changes := conflicts(config, earlier.config, earlier.knows_its_model)):
            listing = "".join(f"\n  {change}" for change in changes)
            raise UserError(f"run.output_dir: '{self.path}' holds another configuration; use a new folder{listing}")

    def check_shared(self, world: World) -> None:
        """Each rank writes its own part of a checkpoint, so on separate disks no checkpoint would ever be whole."""
        marker = world.on_main(self._leave_marker)
        for _ in range(_VISIBILITY_SECONDS):  # a network file system may show it late
            seen = world.gather((self.path / marker).exists())
            if all(seen):
                break
            time.sleep(1)
        world.on_main((self.path / marker).unlink)
        if not all(seen):
            raise UserError(
                f"run.output_dir: rank {seen.index(False)} does not see '{self.path}'; all nodes must share it"
            )

    def _leave_marker(self) -> str:
        marker = files.draft_path(self.path / uuid.uuid4().hex)
        marker.touch()
        return marker.name

    def release(self) -> None:
        if self._lock:
            self._lock.close()

    def begin(self, config: Config, given: Collection[str], step: int, logged: bool) -> None:
        """Forget what was logged after the checkpoint of `step`, since those steps will run again.

        `step` is 0 for a run that does not resume. `logged` says whether that step's own line had been written when it
        was saved. `given` are the keys that the user set.
        """
        if step == 0 and self.model.exists():
            raise UserError(f"run.output_dir: '{self.path}' holds a trained model and no checkpoint to resume from")
        for folder in (self.path, self.checkpoints, self.trajectories, self.trajectories / files.PREVIEWS):
            files.remove_drafts(folder)
        write_config(self.path, config, given)
        last_kept = step if logged else step - 1
        kept = [record for record in read_records(self.metrics) if step > 0 and record["step"] <= last_kept]
        files.write_text(self.metrics, "".join(map(files.json_line, kept)))
        for later in files.trajectory_steps(self.trajectories):
            if later > step:
                files.trajectory_file(self.trajectories, later).unlink(missing_ok=True)

    def add_metrics(self, record: Record) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(files.json_line(record))
            file.flush()
            os.fsync(file.fileno())  # a checkpoint must not get ahead of the log
