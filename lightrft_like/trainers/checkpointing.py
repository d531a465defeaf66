"""Starting a trainer (anew, by resuming, or as a branch), saving it, and exporting its result."""

import copy
import logging
from pathlib import Path
from typing import Any

from lightrft_like.data.validation import ValidatedRows
from lightrft_like.errors import UserError
from lightrft_like.models.loading import ModelLoader
from lightrft_like.runs.checkpoints import Checkpoints, Stateful, latest_whole, load_parts, stored_shapes
from lightrft_like.runs.export import export_checkpoint, is_exported
from lightrft_like.runs.files import Record
from lightrft_like.runs.folder import RunFolder
from lightrft_like.runs.state import Branch, LoopState, find_checkpoints, read_state
from lightrft_like.strategies import MovingAverage
from lightrft_like.trainers.branching import BranchSource
from lightrft_like.trainers.fingerprints import Fingerprints
from lightrft_like.trainers.job import Trainer
from lightrft_like.trainers.malloc_tuning import release_freed_memory
from lightrft_like.trainers.plans import Plan
from lightrft_like.trainers.resuming import check_can_resume

log = logging.getLogger(__name__)


class Checkpointing:
    def __init__(
        self,
        trainer: Trainer,
        folder: RunFolder,
        plan: Plan,
        state: LoopState,
        validated: ValidatedRows,
        rows_in_pass: int,
    ) -> None:
        """`state` is the loop's: `start` fills it from a checkpoint, and `save` stores it."""
        self.trainer = trainer
        self.folder = folder
        self.state = state
        self.validated = validated
        self.rows_in_pass = rows_in_pass
        self.job = trainer.job
        self.config = trainer.job.config
        self.world = trainer.job.world
        self.given_keys = sorted(plan.given_keys)
        self.checkpoints = Checkpoints(folder.checkpoints, self.config.run.keep_checkpoints, self.world)
        self.fingerprints = Fingerprints(trainer.job, plan)
        self._logged_code = self.fingerprints.code  # of the code behind the last line of metrics.jsonl
        self._inherited_reference: MovingAverage | None = None
        self._resumed_step = 0
        self._saved_step = 0

    def start(self) -> None:
        """Load the models. The run's own latest checkpoint comes first, then run.init_from, then model.path."""
        if checkpoint := self.checkpoints.latest():
            self._resume(checkpoint)
        elif self.config.run.init_from:
            self._branch(Path(self.config.run.init_from).expanduser())
        else:
            self._plan_steps(None)
            self._load_models()
            self._begin_folder(resumed_step=0)

    def _resume(self, checkpoint: Path) -> None:
        stored = self.world.on_main(lambda: read_state(checkpoint))
        self.state.load(stored)
        step = self.state.step
        self._plan_steps(self.state.branch)
        check_can_resume(self.job, self.fingerprints, checkpoint, stored, self.trainer.last_step)
        self._load_models()

        log.info("Resuming from %s.", checkpoint)
        self._inherit_reference(checkpoint)
        load_parts(checkpoint, self._parts())
        self.checkpoints.set_aside_after(checkpoint)
        self.trainer.state = copy.deepcopy(self.state.trainer)
        self.trainer.restore(checkpoint)
        self._resumed_step = step
        self._saved_step = step

        self._logged_code = self.fingerprints.code | stored.get("code_fingerprints", {})
        for name in self.fingerprints.changed_code(self._logged_code):
            log.warning("The %s has changed since step %d, and the results up to there are from before.", name, step)
        if step >= self.trainer.last_step:
            log.warning(
                "This job had finished at step %d, so it trained nothing. "
                "Raise run.max_steps to go on, or use a new run.output_dir to start again.",
                step,
            )
        self._begin_folder(resumed_step=step)

    def _branch(self, init_from: Path) -> None:
        candidates = self.world.on_main(lambda: find_checkpoints(init_from, "run.init_from: "))
        checkpoint = latest_whole(candidates, self.world)
        source = BranchSource(checkpoint, self.job, self.fingerprints)
        source.check_settings()
        source.carry_over(self.state)
        self._plan_steps(self.state.branch)
        self._check_steps_are_left(checkpoint)
        self._load_models()

        log.info("Branching from %s.", checkpoint)
        source.check_shapes(self.trainer.learners)
        self._inherit_reference(checkpoint)
        load_parts(checkpoint, {name: part for name, part in self._parts().items() if name in source.shapes})
        if "ema" not in source.shapes:
            self._start_ema()  # again, now from the loaded weights
        self.trainer.state = copy.deepcopy(self.state.trainer)
        if source.has_same_samples:
            self.trainer.restore(checkpoint)
            self._check_steps_are_left(checkpoint)  # dynamic sampling has just recalled how long its pass is

        self._begin_folder(resumed_step=0)
        self.save()  # from here on, the branch does not need its source

    def _plan_steps(self, branch: Branch | None) -> None:
        """Without run.max_steps a run ends with its pass over the data, which a branch may have joined midway."""
        if branch is None or self.config.run.max_steps:
            self.trainer.plan_steps(self.rows_in_pass)
        else:
            self.trainer.plan_steps(self.rows_in_pass - branch["pass_position"])
            self.trainer.last_step += branch["pass_step"]

    def _check_steps_are_left(self, source: Path) -> None:
        step = self.state.step
        if step >= self.trainer.last_step:
            reason = (
                "and a branch goes on counting" if self.config.run.max_steps else "after a whole pass over the data"
            )
            raise UserError(f"run.max_steps: {source} is already at step {step}, {reason}; set it above {step}")

    def _load_models(self) -> None:
        job = self.job
        with job.timer.phase("load"):
            self.trainer.load(ModelLoader(self.config.model, job.pretrained, self.validated.samples, self.world))
            self._start_ema()
            job.strategy.size_passes(self.trainer.learners.values())

    def _start_ema(self) -> None:
        if decay := self.config.optim.ema_decay:
            self.trainer.averages["ema"] = MovingAverage(self.trainer.learners["actor"], decay)

    def _inherit_reference(self, checkpoint: Path) -> None:
        """A reference that the source had refreshed is no longer model.path. So a branch stores it in its own
        checkpoints, even if it refreshes it no further."""
        reference = self.trainer.reference
        if self.state.branch is None or reference is None or "reference" in self.trainer.averages:
            return
        if "reference" in self.world.on_main(lambda: stored_shapes(checkpoint)):
            self._inherited_reference = MovingAverage(self.trainer.learners["actor"], 1.0, reference.assign)

    def _parts(self) -> dict[str, Stateful]:
        """All that has tensors in a checkpoint, by its name there."""
        parts: dict[str, Stateful] = {**self.trainer.learners, **self.trainer.averages}
        if self._inherited_reference:
            parts["reference"] = self._inherited_reference
        return parts

    def _begin_folder(self, resumed_step: int) -> None:
        is_logged = self.state.unlogged is None
        self.world.on_main(lambda: self.folder.begin(self.config, self.given_keys, resumed_step, is_logged))

    def forget_outdated_best(self) -> None:
        """Scores from before a reward was edited cannot be compared with those that follow."""
        best = self.state.best
        if best and self.fingerprints.has_other_rewards(self._logged_code):
            log.warning("Step %d no longer counts as the best, since other code scored it.", best["step"])
            self.state.best = None

    def mark_code_changes(self, record: Record) -> Record:
        """The next line of metrics.jsonl. If it is the first since the user's code changed, it says what changed."""
        changed = [name.partition(" ")[2] for name in self.fingerprints.changed_code(self._logged_code)]
        self._logged_code = self.fingerprints.code
        return record | {"changed": changed} if changed else record

    def save(self) -> None:
        """Save the last whole step, unless that is done."""
        if self.state.step == 0:
            return
        release_freed_memory()
        stored: dict[str, Any] = {
            **self.state.to_json(),
            "config": self.config.model_dump(mode="json"),
            "given": self.given_keys,
            "code_fingerprints": self._logged_code,
        }
        if self.state.step == self._saved_step:  # its tensors are there, but its evaluation may have come since
            self.checkpoints.update_state(stored)
            return
        stored["command"] = self.config.command
        stored["layout"] = self.job.strategy.layout
        stored["data_fingerprints"] = self.fingerprints.data
        stored["model_fingerprints"] = self.fingerprints.model
        experience = self.trainer.experience() if self.world.is_main else None
        self.checkpoints.save(stored, self._parts(), experience)
        self._saved_step = self.state.step

    def export(self) -> None:
        folder = self.folder
        self.world.on_main(lambda: self._export("actor", folder.model, folder.path / "adapter"))
        if "ema" in self.trainer.averages:
            self.world.on_main(lambda: self._export("ema", folder.path / "model-ema", None))

    def _export(self, part: str, model_dir: Path, adapter_dir: Path | None) -> None:
        checkpoint = self.checkpoints.path(self._saved_step)
        trained_nothing = self._saved_step == self._resumed_step
        if trained_nothing and is_exported(checkpoint, self.config, part, model_dir, adapter_dir):
            model_dir.touch()  # `eval` takes a model that is older than a checkpoint's state for an outdated one
        else:
            export_checkpoint(checkpoint, self.config, part, model_dir, adapter_dir)
