"""The loop that all trainers share: check, resume, step, evaluate, log, save."""

import copy
import logging
import math
import time
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from lightrft_like.data.dataset import InvalidRow
from lightrft_like.data.feed import Feed
from lightrft_like.data.survey import survey
from lightrft_like.errors import Exhausted, Interrupted, TrainingError, UserError
from lightrft_like.models.loading import ModelLoader
from lightrft_like.runs.checkpoints import Checkpoints, Saved, read_state
from lightrft_like.runs.export import export_checkpoint
from lightrft_like.runs.folder import Record, RunFolder
from lightrft_like.runs.monitor import Monitor
from lightrft_like.runs.progress import Display
from lightrft_like.strategies import MovingAverage
from lightrft_like.trainers.heap import release_freed_memory
from lightrft_like.trainers.job import Trainer

log = logging.getLogger(__name__)
_MAX_SKIPPED_STEPS = 3


class Loop:
    def __init__(self, trainer: Trainer, folder: RunFolder) -> None:
        self.trainer, self.folder, self.job = trainer, folder, trainer.job
        job, config = self.job, self.job.config
        self.settings, self.world = config.run, job.world
        self.monitor = Monitor(folder.path, config.run.trackers)
        self.checkpoints = Checkpoints(folder.checkpoints, config.run.keep_checkpoints, job.world)
        datasets = filter(None, (job.train, job.eval, job.mixed))
        surveys = {data.role: survey(data, job.world, partial(trainer.check_row, data.role)) for data in datasets}
        for role, found in surveys.items():
            trainer.check_data(role, found)
        self.survey = surveys["train"]
        self.fingerprints = {role: found.fingerprint for role, found in surveys.items()}
        self.eval_rows = np.concatenate(surveys["eval"].rows)[: config.data.max_eval_rows].tolist() if job.eval else []
        self.feed = Feed(job.train, self.survey, job.world, config.run.seed, one_pass=not config.run.max_steps)
        job.last_step = config.run.max_steps or math.ceil(self.feed.order.size / trainer.rows_per_step)
        # As of the last whole step: a step that is abandoned leaves no trace here.
        self.state: dict[str, Any] = {
            "step": 0,
            "position": 0,  # rows drawn so far
            "dropped_rows": self.survey.dropped,
            "skipped_steps": 0,  # in a row, for a non-finite gradient
            "best": None,  # the step and the score of the best evaluation
            "unlogged": {"step": 0} if self.eval_rows else None,  # metrics that wait for their evaluation
            "trainer": copy.deepcopy(trainer.state),
        }

    def run(self) -> None:
        self._start()
        with self.monitor:
            self.world.on_main(lambda: self.monitor.begin(resumed=self.state["step"] > 0))
            self._train()
        self._export()

    def _train(self) -> None:
        job, world, state = self.job, self.world, self.state
        display = Display(state["step"], job.last_step, world.is_main)
        self.feed.position, self.feed.dropped = state["position"], state["dropped_rows"]
        with display.bar, world.stop.listen(), closing(self.feed):
            try:
                self._conclude(display)
                while state["step"] < job.last_step:
                    self._step()
                    self._conclude(display)
            except (Interrupted, InvalidRow, Exhausted):  # all ranks raise these together, with no update half made
                self._save()
                log.warning("Stopped after step %d. The same command resumes from there.", state["step"])
                raise
        self._save()

    def _start(self) -> None:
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

    def _step(self) -> None:
        job, state, step, start = self.job, self.state, self.state["step"] + 1, time.perf_counter()
        job.seconds = {}
        try:
            record, trajectories = self.trainer.step(step, self.feed)
        except Exception:
            if self.world.size == 1 and not self.world.stop.deferred:  # with more ranks, they could not agree to save
                self._save()
            raise
        if average := self.trainer.averages.get("ema"):
            average.update()
        if self.settings.save_trajectories and (trajectories := self.world.concatenate(trajectories)):
            trajectories.sort(key=lambda trajectory: trajectory["group"])
            self.world.on_main(lambda: self.folder.add_trajectories(step, trajectories))
        finite = math.isfinite(record.get("grad_norm", 0.0) + record.get("critic_grad_norm", 0.0))
        state["skipped_steps"] = 0 if finite else state["skipped_steps"] + 1
        if state["skipped_steps"] >= _MAX_SKIPPED_STEPS:
            raise TrainingError(
                f"the gradient was not finite for {_MAX_SKIPPED_STEPS} steps; lower optim.learning_rate"
            )
        if not finite:
            log.warning("Step %d skipped an update, because its gradient was not finite.", step)
        state["dropped_rows"] = self.feed.dropped
        seconds = time.perf_counter() - start
        speed = {"step_seconds": seconds, "tokens_per_second": record["completion_tokens"] / seconds, **job.seconds}
        record = {"step": step, **record, "dropped_rows": state["dropped_rows"], **speed}
        state.update(step=step, position=self.feed.position, unlogged=record, trainer=copy.deepcopy(self.trainer.state))
        self.world.stop.deferred = False

    def _conclude(self, display: Display) -> None:
        """Evaluate, log and save the last step, as far as each is due."""
        record: Record | None = self.state["unlogged"]
        if record is None:
            return
        step, improved = record["step"], False
        if self.eval_rows and (step == 0 or self._due(self.settings.eval_every)):
            with self.job.phase("eval"):
                record = record | self.trainer.evaluate(step, self.eval_rows)
            score, best = self.trainer.score(record), self.state["best"]
            improved = (
                self.settings.keep_best and step > 0 and score is not None and (not best or score > best["score"])
            )
            if improved:
                self.state["best"] = {"step": step, "score": score}
        self.world.on_main(lambda: self.folder.add_metrics(record))
        display.show(record)
        self.state["unlogged"] = None
        self.monitor.add(record)
        if improved or self._due(self.settings.save_every):
            self._save()

    def _due(self, interval: int) -> bool:
        return self.state["step"] == self.job.last_step or (interval > 0 and self.state["step"] % interval == 0)

    def _save(self) -> None:
        job, state = self.job, self.state
        release_freed_memory()
        facts = {"command": job.command, "data_fingerprints": self.fingerprints, "layout": job.strategy.layout}
        whole = {**state, **facts, "config": job.config.model_dump(mode="json")}
        if state["step"] > self._saved_step:
            self.checkpoints.save(whole, self._parts(), self.trainer.experience() if self.world.is_main else None)
            self._saved_step = state["step"]
        elif state["step"]:  # resumed in the middle of this step's evaluation, or with nothing left to do
            self.checkpoints.restate(whole)

    def _export(self) -> None:
        checkpoint, folder = self.checkpoints.latest(), self.folder
        assert checkpoint is not None
        export = partial(export_checkpoint, checkpoint, self.job.config, self.job.command)
        self.world.on_main(lambda: export("actor", folder.model, folder.path / "adapter"))
        if "ema" in self.trainer.averages:
            self.world.on_main(lambda: export("ema", folder.path / "model-ema", None))
        log.info("Done. The model is in %s, and its report in %s.", folder.model, self.monitor.page)
