"""checkpoints/step-N: tensors in torch.distributed.checkpoint's format, and state.json for the rest."""

import functools
import io
import json
import logging
import shutil
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch.distributed.checkpoint as dcp
from torch import Tensor

from lightrft_like.distributed import World
from lightrft_like.errors import TrainingError, UserError, first_line
from lightrft_like.runs import files
from lightrft_like.runs.checksums import file_checksums, this_ranks_share
from lightrft_like.runs.state import (
    FORMAT_VERSION,
    DamagedCheckpoint,
    checkpoint_files,
    checkpoint_path,
    damaged,
    list_checkpoints,
    read_json,
    read_state,
    write_state,
)

log = logging.getLogger(__name__)
Shapes = dict[str, tuple[int, ...]]  # by the weight's name


class Stateful(Protocol):
    """A part of a checkpoint: a model with its optimizer, or a moving average."""

    def state(self) -> dict[str, Any]: ...

    def load_state(self, read: Callable[[dict[str, Any]], None]) -> None: ...


class Checkpoints:
    """A run's checkpoints/ folder. All ranks call each method together."""

    def __init__(self, folder: Path, keep: int, world: World) -> None:
        self.folder = folder
        self.keep = keep
        self.world = world

    def path(self, step: int) -> Path:
        return checkpoint_path(self.folder, step)

    def latest(self) -> Path | None:
        """The one to resume from."""
        saved = self.world.on_main(lambda: list_checkpoints(self.folder))
        return latest_whole(saved, self.world) if saved else None

    def set_aside_after(self, checkpoint: Path) -> None:
        """Rename the later, damaged checkpoints so that they are not taken for the latest."""

        def rename() -> None:
            saved = list_checkpoints(self.folder)
            for later in saved[saved.index(checkpoint) + 1 :]:
                log.warning("The damaged checkpoint is now %s; you can delete it.", files.set_aside(later, "damaged"))

        self.world.on_main(rename)

    def save(self, state: Mapping[str, Any], parts: Mapping[str, Stateful], experience: Any = None) -> None:
        """Write a draft, read it back for its checksums, give it its name, and only then remove old checkpoints."""
        target = self.path(state["step"])
        draft = files.draft_path(target)

        def failure(cause: str) -> TrainingError:
            self.world.on_main(lambda: shutil.rmtree(draft, ignore_errors=True))
            return TrainingError(f"{target}: saving failed ({cause}); earlier checkpoints are whole")

        try:
            with _without_single_process_warning():
                dcp.save({name: part.state() for name, part in parts.items()}, checkpoint_id=draft)
        except dcp.CheckpointException as error:
            raise failure(_cause(error)) from None
        sizes = self.world.on_main(lambda: _complete_draft(draft, experience))
        checksums = file_checksums(draft, sizes, self.world)
        if unreadable := [name for name, checksum in checksums.items() if None in checksum["crc32"]]:
            raise failure(f"{unreadable[0]} cannot be read back")

        def publish() -> None:
            write_state(draft, {"format_version": FORMAT_VERSION, **state, "files": checksums})
            files.publish(target)
            self._remove_old(state)

        self.world.on_main(publish)

    def update_state(self, changes: Mapping[str, Any]) -> None:
        """Update state.json in a checkpoint whose tensors are still right."""

        def update() -> None:
            checkpoint = self.path(changes["step"])
            stored = read_state(checkpoint)
            state = {**stored, **changes}
            if json.dumps(state) != json.dumps(stored):  # as text, since NaN does not equal itself
                write_state(checkpoint, state)
            self._remove_old(state)

        self.world.on_main(update)

    def _remove_old(self, state: Mapping[str, Any]) -> None:
        best = self.path(state["best"]["step"]) if state["best"] else None
        for old in list_checkpoints(self.folder)[: -self.keep]:
            if old != best and not old.is_symlink():  # a link leads to the user's own copy
                files.discard(old, checkpoint_files(old))


def _complete_draft(draft: Path, experience: Any) -> dict[str, int]:
    """Add the experience to the tensors. Returns the size of each file that a resume will read."""
    # The index names the other ranks' files, which a network file system may not list yet.
    names = [".metadata", *dict.fromkeys(name for name, _, _ in _tensor_locations(draft))]
    if experience is not None:
        files.write_text(draft / "experience.json", json.dumps(experience))
        names.append("experience.json")
    return {name: (draft / name).stat().st_size for name in names}


# Reading


def load_parts(checkpoint: Path, parts: Mapping[str, Stateful]) -> None:
    """All ranks call this together. Their number and their strategy need not be those that saved the checkpoint."""

    def read_part(name: str, state: dict[str, Any]) -> None:
        _read_into(checkpoint, {name: state})

    for name, part in parts.items():
        part.load_state(functools.partial(read_part, name))


def read_weights(checkpoint: Path, part: str, weights: dict[str, Tensor]) -> None:
    """Fill those of `weights` that were trained, in this process alone."""
    names = stored_shapes(checkpoint)[part]
    if unknown := [name for name in names if name not in weights]:
        raise UserError(f"{checkpoint}: it has the weight '{unknown[0]}', which the base model lacks")
    _read_into(checkpoint, {f"{part}.model.{name}": weights[name] for name in names}, single_process=True)


def read_experience(checkpoint: Path) -> Any:
    return read_json(checkpoint, "experience.json")


def stored_shapes(checkpoint: Path) -> dict[str, Shapes]:
    """The weights of each part, such as "actor", that the checkpoint holds."""
    shapes: dict[str, Shapes] = {}
    for key, entry in dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata.items():
        part, _, rest = key.partition(".")
        if rest.startswith("model.") and isinstance(entry, dcp.TensorStorageMetadata):
            shapes.setdefault(part, {})[rest.removeprefix("model.")] = tuple(entry.size)
    return shapes


def _read_into(checkpoint: Path, tensors: dict[str, Any], single_process: bool = False) -> None:
    try:
        with _without_single_process_warning():
            dcp.load(tensors, checkpoint_id=checkpoint, no_dist=single_process)
    except dcp.CheckpointException as error:
        raise UserError(f"{checkpoint}: cannot be read ({_cause(error)}); remove it to use an earlier one") from None


@contextmanager
def _without_single_process_warning() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(assuming the intent|single process).*")
        yield


def _cause(error: dcp.CheckpointException) -> str:
    first_failure, _traceback = next(iter(error.failures.values()))
    return first_line(first_failure.__context__ or first_failure)


# Finding damage


def latest_whole(checkpoints: Sequence[Path], world: World) -> Path:
    """The last of these checkpoints that is not damaged. All ranks call this, and share the reading."""
    problems = []
    for checkpoint in reversed(checkpoints):
        try:
            _verify(checkpoint, world)
        except DamagedCheckpoint as error:
            problems.append(str(error))
            continue
        for problem in problems:
            log.warning("%s. Taking %s instead.", problem, checkpoint.name)
        return checkpoint
    raise DamagedCheckpoint(
        "\n".join([*problems, "Restore a checkpoint from a copy, or train anew in another folder."])
    )


def _verify(checkpoint: Path, world: World) -> None:
    state = world.on_main(lambda: read_state(checkpoint))
    if state["format_version"] == 1:
        _verify_format_1(checkpoint, world)
        return
    expected = state["files"]
    actual = file_checksums(checkpoint, {name: stored["size"] for name, stored in expected.items()}, world)
    for name in expected:
        if None in actual[name]["crc32"]:
            raise damaged(checkpoint, name, "is missing or cannot be read")
        if actual[name] != expected[name]:
            raise damaged(checkpoint, name, "does not match its checksum")


def _verify_format_1(checkpoint: Path, world: World) -> None:
    """It has no checksums of ours. But torch stores each tensor as a zip archive, with a CRC that it never checks."""
    if world.on_main((checkpoint / "experience.json").exists):
        world.on_main(lambda: bool(read_experience(checkpoint)))  # as a bool, so that it is not sent to all ranks
    locations = world.on_main(lambda: _tensor_locations(checkpoint))
    broken_here = [
        name
        for name, offset, length in this_ranks_share(locations, world)
        if not _is_whole_archive(checkpoint / name, offset, length)
    ]
    if broken := world.concatenate(broken_here):
        raise damaged(checkpoint, broken[0], "does not match its checksum")


def _tensor_locations(checkpoint: Path) -> list[tuple[str, int, int]]:
    """Each stored tensor's file, offset and length."""
    try:
        entries = dcp.FileSystemReader(checkpoint).read_metadata().storage_data.values()
        return sorted((entry.relative_path, entry.offset, entry.length) for entry in entries)
    except Exception as error:  # a damaged pickle can raise anything
        raise damaged(checkpoint, ".metadata", f"cannot be read ({first_line(error)})") from None


def _is_whole_archive(path: Path, offset: int, length: int) -> bool:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return zipfile.ZipFile(io.BytesIO(file.read(length))).testzip() is None
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile):
        return False
