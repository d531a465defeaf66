"""Loading a trainer, from its last checkpoint if it has one; saving it; and exporting its result."""

import copy
import logging
from pathlib import Path
from typing import Any

from lightrft_like.config.code_fingerprints import code_fingerprint
from lightrft_like.config.importing import import_function, is_import_path, name_of
from lightrft_like.data.fingerprints import data_fingerprint
from lightrft_like.data.format_1 import matches_format_1
from lightrft_like.data.validation import Survey
from lightrft_like.errors import UserError
from lightrft_like.models.loading import ModelLoader
from lightrft_like.runs.checkpoints import Checkpoints, Saved
from lightrft_like.runs.export import export_checkpoint, is_exported
from lightrft_like.runs.folder import Record, RunFolder
from lightrft_like.runs.model_fingerprints import model_fingerprints, refuse_other_model, weights_fingerprint
from lightrft_like.runs.state import read_state
from lightrft_like.strategies import MovingAverage
from lightrft_like.trainers.job import Trainer
from lightrft_like.trainers.malloc_tuning import release_freed_memory
from lightrft_like.trainers.plans import Plan

log = logging.getLogger(__name__)


class Checkpointing:
    def __init__(
        self, trainer: Trainer, folder: RunFolder, surveys: dict[str, Survey], state: dict[str, Any], plan: Plan
    ) -> None:
        """`state` is the loop's own. `start` fills it from the checkpoint, and `save` stores it."""
        self.trainer, self.folder, self.job, self.state = trainer, folder, trainer.job, state
        self.world, self.survey = self.job.world, surveys["train"]
        job, world = self.job, self.world
        self.checkpoints = Checkpoints(folder.checkpoints, job.config.run.keep_checkpoints, world)
        self.given_keys = sorted(plan.given_keys)
        self.datasets = {data.role: data for data in (job.train, job.eval, job.mixed) if data}
        self.data_fingerprints = {role: data_fingerprint(data, world) for role, data in self.datasets.items()}
        self.model_fingerprints = world.on_main(lambda: model_fingerprints(job.config.model, job.pretrained))
        self.code_fingerprints = world.on_main(lambda: _code_fingerprints(plan))
        self._logged_code = self.code_fingerprints  # of the code behind the last line of metrics.jsonl
        self._first_step = self._saved_step = 0

    def start(self) -> None:
        job, checkpoint = self.job, self.checkpoints.latest()
        stored = self.world.on_main(lambda: read_state(checkpoint) if checkpoint else {})
        if checkpoint:
            self._check_job(checkpoint, stored)
        with job.phase("load"):
            self.trainer.load(ModelLoader(job.config.model, job.pretrained, self.survey.samples, self.world))
            if decay := job.config.optim.ema_decay:
                self.trainer.averages["ema"] = MovingAverage(self.trainer.learners["actor"], decay)
            job.strategy.size_passes(self.trainer.learners.values())
        if checkpoint:
            self._resume(checkpoint, stored)
        step, logged = self.state["step"], self.state["unlogged"] is None
        self._first_step = self._saved_step = step
        self.world.on_main(lambda: self.folder.begin(job.config, self.given_keys, step, logged))

    def _check_data(self, checkpoint: Path, stored: dict[str, Any]) -> None:
        for role, dataset in self.datasets.items():
            earlier = stored["data_fingerprints"].get(role)
            if stored["format_version"] == 1:
                same = matches_format_1(dataset, self.world, earlier)
            else:
                same = earlier == self.data_fingerprints[role]
            if same is None:
                log.warning(
                    "data.%s: its files or rows are now read differently than by the release that wrote %s, "
                    "so there is no telling whether they have changed.",
                    role,
                    checkpoint,
                )
            elif not same:
                raise UserError(f"data.{role}: its rows have changed since {checkpoint}; use a new folder")

    def _check_job(self, checkpoint: Path, stored: dict[str, Any]) -> None:
        job = self.job
        if stored["command"] != job.command:
            raise UserError(f"run.output_dir: it holds a run of `{stored['command']}`; use a new folder")
        self._check_data(checkpoint, stored)
        remedy = "restore the original, or use a new folder"
        self.world.on_main(lambda: refuse_other_model(self.model_fingerprints, job.pretrained, checkpoint, remedy))
        if stored["step"] > job.last_step:
            raise UserError(f"run.max_steps: {checkpoint} is already past step {job.last_step}")
        if job.config.optim.optimizer != "adamw" and stored["layout"] != job.strategy.layout:
            raise UserError(f"strategy: 8-bit optimizer state resumes only as it was saved: {stored['layout']}")

    def _resume(self, checkpoint: Path, stored: dict[str, Any]) -> None:
        log.info("Resuming from %s.", checkpoint)
        self.checkpoints.load(checkpoint, self._parts())
        self.checkpoints.set_aside_after(checkpoint)
        self.state.update({key: stored[key] for key in self.state})
        self.trainer.state = copy.deepcopy(stored["trainer"])
        self.trainer.restore(checkpoint)
        self._logged_code = self.code_fingerprints | stored.get("code_fingerprints", {})
        step = self.state["step"]
        for name in self._changed_code():
            log.warning("The %s has changed since step %d, and the results up to there are from before.", name, step)
        if step >= self.job.last_step:
            log.warning(
                "This job had finished at step %d, so it trained nothing. "
                "Raise run.max_steps to go on, or use a new run.output_dir to start again.",
                step,
            )

    def _changed_code(self) -> list[str]:
        return [name for name, found in self.code_fingerprints.items() if found != self._logged_code[name]]

    def marked(self, record: Record) -> Record:
        """The next line of metrics.jsonl. If it is the first since the user's code changed, it says what changed."""
        changed = [name.partition(" ")[2] for name in self._changed_code()]
        self._logged_code = self.code_fingerprints
        return record | {"changed": changed} if changed else record

    def _parts(self) -> dict[str, Saved]:
        return {**self.trainer.learners, **self.trainer.averages}

    def save(self) -> None:
        job, state = self.job, self.state
        release_freed_memory()
        progress = {
            **state,
            "config": job.config.model_dump(mode="json"),
            "given": self.given_keys,
            "code_fingerprints": self._logged_code,
        }
        if state["step"] > self._saved_step:
            basis = {
                "command": job.command,
                "layout": job.strategy.layout,
                "data_fingerprints": self.data_fingerprints,
                "model_fingerprints": self.model_fingerprints,
            }
            experience = self.trainer.experience() if self.world.is_main else None
            self.checkpoints.save(progress | basis, self._parts(), experience)
            self._saved_step = state["step"]
        elif state["step"]:  # resumed in the middle of this step's evaluation, or with nothing left to do
            self.checkpoints.restate(progress)

    def export(self) -> None:
        folder = self.folder
        self.world.on_main(lambda: self._export("actor", folder.model, folder.path / "adapter"))
        if "ema" in self.trainer.averages:
            self.world.on_main(lambda: self._export("ema", folder.path / "model-ema", None))

    def _export(self, part: str, model_dir: Path, adapter_dir: Path | None) -> None:
        job, checkpoint = self.job, self.checkpoints.path(self._saved_step)
        arguments = (checkpoint, job.config, job.command, part, model_dir, adapter_dir)
        if self._saved_step == self._first_step and is_exported(*arguments):
            model_dir.touch()  # `eval` takes a model that is older than a checkpoint's state for an outdated one
        else:
            export_checkpoint(*arguments)


def _code_fingerprints(plan: Plan) -> dict[str, str]:
    """Of the user's code and of reward models. Each key is a kind and a name, as in "reward accuracy"."""
    found = {}
    for reward in plan.rewards:
        path = reward.config.path
        fingerprint = weights_fingerprint(path, "rewards") if path else code_fingerprint(reward.function)
        found[f"reward {reward.label}"] = fingerprint
    functions = [("tool", tool) for tool in plan.tools]
    if plan.environment:
        functions.append(("environment", plan.environment))
    for kind in ("loss", "advantage"):
        if is_import_path(name := getattr(plan.config.algorithm, kind)):
            functions.append((kind, import_function(name, f"algorithm.{kind}")))
    for kind, function in functions:
        found[f"{kind} {name_of(function).rpartition(':')[2]}"] = code_fingerprint(function)
    return found
