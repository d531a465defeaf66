"""Writing a step's samples to trajectories/."""

from pathlib import Path
from typing import Any

from lightrft_like.config import RunConfig
from lightrft_like.distributed import World
from lightrft_like.runs import files
from lightrft_like.runs.files import Attachment, Record


class TrajectoryWriter:
    def __init__(self, folder: Path, settings: RunConfig, world: World) -> None:
        self.folder, self.settings, self.world = folder, settings, world

    def add(self, step: int, own: list[Record]) -> None:
        """All ranks call it together, each with the lines of its own samples."""
        if self.settings.save_trajectories and (records := self.world.concatenate(own)):
            records.sort(key=lambda record: record["group"])
            self.world.on_main(lambda: self._write(step, records))

    def flush(self) -> None:
        """Return once every step that was added is on the disk. All ranks call it together."""

    def _write(self, step: int, records: list[Record]) -> None:
        self.folder.mkdir(exist_ok=True)
        lines = "".join(files.json_line(record, self._stored) for record in records)
        files.write_text(files.trajectory_file(self.folder, step), lines)

    def _stored(self, value: Any) -> str:
        """What a trajectory says in place of a value that JSON cannot hold."""
        if not isinstance(value, Attachment):
            return str(value)
        if not (path := self.folder / files.PREVIEWS / value.name).exists():
            path.parent.mkdir(exist_ok=True)
            files.write_bytes(path, value.content)
        return value.name
