"""Writing a step's samples to trajectories/. Each rank encodes its own lines, and rank 0 only writes bytes."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from lightrft_like.config import Config, RunConfig
from lightrft_like.distributed import World
from lightrft_like.runs import files
from lightrft_like.runs.files import Attachment, Record

# These fields have an entry for each token, and are most of a line. They may be lists or numpy arrays.
_NUMBER_FIELDS = ("prompt_ids", "completion_ids", "mask", "logprobs", "entropy", "advantages")


def keeps_step(config: Config, step: int, last_step: int) -> bool:
    """Whether the samples that `step` draws are saved. Under `rollout.sync_every` it draws for later steps too."""
    if not config.run.save_trajectories:
        return False
    served_steps = range(step, step + config.rollout.sync_every)
    interval = config.run.save_trajectories_every
    return any(served in (1, last_step) or served % interval == 0 for served in served_steps)


class TrajectoryWriter:
    def __init__(self, folder: Path, settings: RunConfig, world: World) -> None:
        self.folder = folder
        self.settings = settings
        self.world = world
        self._unsynced: list[Path] = []  # on rank 0

    def add(self, step: int, records: list[Record]) -> None:
        """All ranks call it together, each with the lines of its own samples."""
        if not self.settings.save_trajectories:
            return
        attachments: set[Attachment] = set()
        local_lines = [(record["group"], _encoded(record, attachments)) for record in records]
        lines: list[tuple[int, bytes]] = []
        for rank_lines, rank_attachments in self.world.gather((local_lines, attachments)):
            lines += rank_lines
            attachments = attachments | rank_attachments
        if lines:
            lines.sort(key=lambda line: line[0])  # by group; a group's samples keep their order
            self.world.on_main(lambda: self._write(step, [encoded for _, encoded in lines], attachments))

    def flush(self) -> None:
        """Return once every step that was added is on the disk. All ranks call it together."""
        self.world.on_main(self._sync)

    def _write(self, step: int, lines: list[bytes], attachments: set[Attachment]) -> None:
        """It does not wait for the disk: only a checkpoint needs that, since a resume removes all later steps."""
        self.folder.mkdir(exist_ok=True)
        for attachment in attachments:
            preview = self.folder / files.PREVIEWS / attachment.name
            if not preview.exists():
                preview.parent.mkdir(exist_ok=True)
                files.write_bytes(preview, attachment.content)
        path = files.trajectory_file(self.folder, step)
        with files.draft_path(path).open("wb") as file:
            file.writelines(lines)
        files.draft_path(path).replace(path)
        self._unsynced.append(path)

    def _sync(self) -> None:
        for path in self._unsynced:
            with suppress(FileNotFoundError):  # the user may have moved it away to make room
                files.sync(path)
        self._unsynced.clear()


def _encoded(record: Record, attachments: set[Attachment]) -> bytes:
    """The record as a line of JSON. Its attachments are named in the line, and added to `attachments`.

    orjson is several times faster on numbers. The rest goes through the standard library, which takes any string and
    writes ASCII, so that no reader finds a line break in a response.
    """

    def serialize_other(value: Any) -> str:
        if not isinstance(value, Attachment):
            return str(value)
        attachments.add(value)
        return value.name

    numbers = {name: record[name] for name in _NUMBER_FIELDS if name in record}
    rest = {name: value for name, value in record.items() if name not in numbers}
    # Two JSON objects are joined into one: the first loses its closing brace, and the second its opening one.
    start = files.json_line(rest, serialize_other).removesuffix("}\n").encode()
    end = orjson.dumps(numbers, option=orjson.OPT_SERIALIZE_NUMPY)
    return b"".join((start, b",", memoryview(end)[len("{") :], b"\n"))
