"""checkpoints/step-N: tensors in torch.distributed.checkpoint's format, and state.json for the rest."""

import json
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp

from lightrft_like.distributed import World
from lightrft_like.errors import TrainingError, UserError, first_line
from lightrft_like.runs import files
from lightrft_like.strategies import Learner

FORMAT_VERSION = 1


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first. Only whole ones ever have such a name."""
    found = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


def read_state(checkpoint: Path) -> dict[str, Any]:
    try:
        state = json.loads((checkpoint / "state.json").read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{checkpoint}: damaged ({error}); remove it to resume from an earlier checkpoint") from None
    if state.get("format_version") != FORMAT_VERSION:
        found = state.get("format_version")
        raise UserError(f"{checkpoint}: its format is {found}, and this release reads {FORMAT_VERSION}; upgrade")
    return state


@contextmanager
def _quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(assuming the intent|single process).*")
        yield


def _cause(error: dcp.CheckpointException) -> str:
    failure = next(iter(error.failures.values()))[0]
    return first_line(failure.__context__ or failure)


class Checkpoints:
    def __init__(self, folder: Path, keep: int, world: World) -> None:
        self.folder, self.keep, self.world = folder, keep, world

    def latest(self) -> Path | None:
        return self.world.on_main(lambda: next(reversed(list_checkpoints(self.folder)), None))

    def save(self, state: Mapping[str, Any], learners: Mapping[str, Learner]) -> None:
        target = self.folder / f"step-{state['step']:06d}"
        tensors = {name: learner.state() for name, learner in learners.items()}
        try:
            with _quiet():
                dcp.save(tensors, checkpoint_id=files.partial(target))
        except dcp.CheckpointException as error:
            self.world.on_main(lambda: shutil.rmtree(files.partial(target), ignore_errors=True))
            raise TrainingError(f"{target}: saving failed ({_cause(error)}); earlier checkpoints are whole") from None
        self.world.on_main(lambda: self._finish(target, state))

    def _finish(self, target: Path, state: Mapping[str, Any]) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **state}, indent=2)
        files.write_text(files.partial(target) / "state.json", text)
        files.publish(target)
        for old in list_checkpoints(self.folder)[: -self.keep]:
            files.discard(old)

    def load(self, checkpoint: Path, learners: Mapping[str, Learner]) -> None:
        tensors = {name: learner.state() for name, learner in learners.items()}
        try:
            with _quiet():
                dcp.load(tensors, checkpoint_id=checkpoint)
        except dcp.CheckpointException as error:
            raise UserError(
                f"{checkpoint}: cannot be read ({_cause(error)}); remove it to use an earlier one"
            ) from None
        for name, learner in learners.items():
            learner.load_state(tensors[name])
