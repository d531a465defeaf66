"""Loading a trainer, from its last checkpoint if it has one; saving it; and exporting its result."""

import copy
import logging
from functools import partial
from typing import Any

from lightrft_like.data.survey import Survey
from lightrft_like.errors import UserError
from lightrft_like.models.loading import ModelLoader
from lightrft_like.runs.checkpoints import Checkpoints, Saved, read_state
from lightrft_like.runs.export import export_checkpoint
from lightrft_like.runs.folder import RunFolder
from lightrft_like.strategies import MovingAverage
from lightrft_like.trainers.heap import release_freed_memory
from lightrft_like.trainers.job import Trainer

log = logging.getLogger(__name__)


class Checkpointing:
    def __init__(self, trainer: Trainer, folder: RunFolder, surveys: dict[str, Survey], state: dict[str, Any]) -> None:
        """`state` is the loop's own. `start` fills it from the checkpoint, and `save` stores it."""
        self.trainer, self.folder, self.job, self.state = trainer, folder, trainer.job, state
        self.world, self.survey = self.job.world, surveys["train"]
        self.checkpoints = Checkpoints(folder.checkpoints, self.job.config.run.keep_checkpoints, self.world)
        self.fingerprints = {role: found.fingerprint for role, found in surveys.items()}

    def start(self) -> None:
        job, checkpoint = self.job, self.checkpoints.latest()
        stored = read_state(checkpoint) if checkpoint else {}
        if stored and stored["command"] != job.command:
            raise UserError(f"run.output_dir: it holds a run of `{stored['command']}`; use a new folder")
        for role, fingerprint in self.fingerprints.items():
            if stored and stored["data_fingerprints"].get(role) != fingerprint:
                raise UserError(f"data.{role}: its rows have changed since {checkpoint}; use a new folder")
        if stored and stored["step"] > job.last_step:
            raise UserError(f"run.max_steps: {checkpoint} is already past step {job.last_step}")
        if stored and job.config.optim.optimizer != "adamw" and stored["layout"] != job.strategy.layout:
            raise UserError(f"strategy: 8-bit optimizer state resumes only as it was saved: {stored['layout']}")
        with job.phase("load"):
            self.trainer.load(ModelLoader(job.config.model, job.pretrained, self.survey.samples, self.world))
            if decay := job.config.optim.ema_decay:
                self.trainer.averages["ema"] = MovingAverage(self.trainer.learners["actor"], decay)
            job.strategy.size_passes(self.trainer.learners.values())
        if checkpoint:
            log.info("Resuming from %s.", checkpoint)
            self.checkpoints.load(checkpoint, self._parts())
            self.state.update({key: stored[key] for key in self.state})
            self.trainer.state = copy.deepcopy(stored["trainer"])
            self.trainer.restore(checkpoint)
        self._saved_step = self.state["step"]
        self.world.on_main(lambda: self.folder.begin(job.config, self.state["step"], self.state["unlogged"] is None))

    def _parts(self) -> dict[str, Saved]:
        return {**self.trainer.learners, **self.trainer.averages}

    def save(self) -> None:
        job, state = self.job, self.state
        release_freed_memory()
        facts = {"command": job.command, "data_fingerprints": self.fingerprints, "layout": job.strategy.layout}
        whole = {**state, **facts, "config": job.config.model_dump(mode="json")}
        if state["step"] > self._saved_step:
            self.checkpoints.save(whole, self._parts(), self.trainer.experience() if self.world.is_main else None)
            self._saved_step = state["step"]
        elif state["step"]:  # resumed in the middle of this step's evaluation, or with nothing left to do
            self.checkpoints.restate(whole)

    def export(self) -> None:
        checkpoint, folder = self.checkpoints.latest(), self.folder
        assert checkpoint is not None
        export = partial(export_checkpoint, checkpoint, self.job.config, self.job.command)
        self.world.on_main(lambda: export("actor", folder.model, folder.path / "adapter"))
        if "ema" in self.trainer.averages:
            self.world.on_main(lambda: export("ema", folder.path / "model-ema", None))
