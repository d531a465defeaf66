"""TensorBoard and Weights & Biases. Each is given all of metrics.jsonl, so either may be switched on at a resume."""

import os
from pathlib import Path
from typing import Protocol

from lightrft_like.errors import UserError, first_line
from lightrft_like.runs import files
from lightrft_like.runs.report.page import settings_of


class Tracker(Protocol):
    def __init__(self, folder: Path, resumed: bool) -> None: ...

    def log(self, step: int, values: dict[str, float]) -> None: ...

    def close(self, failed: bool) -> None: ...


class TensorBoard:
    _SUFFIX = ".lightrft-like"

    def __init__(self, folder: Path, resumed: bool) -> None:
        from torch.utils.tensorboard import SummaryWriter

        for earlier in (folder / "tensorboard").glob(f"events.*{self._SUFFIX}"):
            earlier.unlink()  # it may hold steps that the resume has rolled back
        self.writer = SummaryWriter(str(folder / "tensorboard"), flush_secs=10, filename_suffix=self._SUFFIX)

    def log(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)

    def close(self, failed: bool) -> None:
        self.writer.close()


class Wandb:
    def __init__(self, folder: Path, resumed: bool) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        id_file = folder / "wandb" / "run-id"
        try:
            self.run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "lightrft-like"),
                name=os.environ.get("WANDB_NAME", folder.resolve().name),
                id=id_file.read_text() if resumed and id_file.exists() else None,
                resume="allow",
                dir=folder,
                config=settings_of(folder),
                settings=wandb.Settings(console="off", x_disable_meta=True),  # the command line may hold a password
            )
        except wandb.Error as error:
            hint = "run `wandb login`, or set WANDB_MODE=offline"
            raise UserError(f"run.trackers: wandb did not start ({hint}): {first_line(error)}") from error
        id_file.parent.mkdir(exist_ok=True)
        files.write_text(id_file, self.run.id)
        self.first_new_step = self.run.step  # the service keeps the steps that it has, and refuses them a second time

    def log(self, step: int, values: dict[str, float]) -> None:
        if step >= self.first_new_step:
            self.run.log(values, step=step, commit=True)

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


TRACKERS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "wandb": Wandb}
