"""The loop that all trainers share: check, resume, step, evaluate, log, save."""

import copy
import logging
import math
import time
from contextlib import closing
from functools import partial
from typing import Any

from lightrft_like.data.feed import Feed
from lightrft_like.data.validation import survey
from lightrft_like.distributed.stopping import PeerFailed
from lightrft_like.errors import Interrupted, TrainingError, first_line
from lightrft_like.runs.folder import Record, RunFolder
from lightrft_like.runs.monitor import Monitor
from lightrft_like.runs.progress import Display
from lightrft_like.runs.trajectories import TrajectoryWriter
from lightrft_like.trainers.checkpointing import Checkpointing
from lightrft_like.trainers.job import Trainer
from lightrft_like.trainers.plans import Plan

log = logging.getLogger(__name__)
_MAX_SKIPPED_STEPS = 3


class Loop:
    def __init__(self, trainer: Trainer, folder: RunFolder, plan: Plan) -> None:
        self.trainer, self.folder, self.job = trainer, folder, trainer.job
        job, config = self.job, self.job.config
        self.settings, self.world = config.run, job.world
        self.monitor = Monitor(folder.path, config.run.trackers)
        datasets = filter(None, (job.train, job.eval, job.mixed))
        surveys = {data.role: survey(data, job.world, partial(trainer.check_row, data.role)) for data in datasets}
        for role, found in surveys.items():
            trainer.check_data(role, found)
        self.survey = surveys["train"]
        if job.eval:
            self.survey.warn_of_overlap(surveys["eval"])
        self.eval_rows = surveys["eval"].eval_rows(config.data.max_eval_rows) if job.eval else []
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
        self.checkpointing = Checkpointing(trainer, folder, surveys, self.state, plan)
        self.trajectories = TrajectoryWriter(folder.trajectories, config.run, job.world)
        self._unwritten: list[Record] | None = None  # this rank's trajectories of the last step, until they are written
        self._saving = False

    def run(self) -> None:
        self.checkpointing.start()
        with self.monitor:
            self.world.on_main(lambda: self.monitor.begin(resumed=self.state["step"] > 0))
            self._train()
        self.checkpointing.export()
        log.info("Done. The model is in %s, and its report in %s.", self.folder.model, self.monitor.page)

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
                self._save()
            except (Exception, Interrupted, PeerFailed) as error:
                self._save_after(error)
                raise

    def _save_after(self, error: BaseException) -> None:
        """Save the last whole step, unless some rank's weights have moved on from it."""
        world, step = self.world, self.state["step"]
        failed_here = not isinstance(error, PeerFailed)
        if failed_here and (self._saving or world.stop.deferred):
            return
        if not world.stop_together(error, patient=step > 0):
            return
        if set(world.gather((step, world.stop.deferred))) != {(step, False)}:
            return
        try:
            self._write_trajectories()
            self.trajectories.flush()
        except (Exception, PeerFailed) as second:  # the weights matter more
            log.warning("The trajectories of step %d may be missing.", step)
            if not world.stop_together(second):
                return
        try:
            self.checkpointing.save()
        except Exception as second:
            if isinstance(error, Interrupted):
                raise
            log.error("Step %d could not be saved: %s", step, first_line(second))  # `error` is the one to raise
            return
        world.stop.together = True
        if step:
            log.warning("Stopped after step %d. The same command resumes from there.", step)

    def _step(self) -> None:
        job, state, step, start = self.job, self.state, self.state["step"] + 1, time.perf_counter()
        job.seconds = {}
        record, trajectories = self.trainer.step(step, self.feed)
        if average := self.trainer.averages.get("ema"):
            average.update()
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
        self._unwritten = trajectories
        self.world.stop.deferred = False
        self._write_trajectories()

    def _write_trajectories(self) -> None:
        if self._unwritten is not None:
            self.trajectories.add(self.state["step"], self._unwritten)
            self._unwritten = None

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
        record = self.checkpointing.marked(record)
        self.world.on_main(lambda: self.folder.add_metrics(record))
        display.show(record, self.job.last_step)
        self.state["unlogged"] = None
        self.monitor.add(record)
        if improved or self._due(self.settings.save_every):
            self._save()

    def _due(self, interval: int) -> bool:
        return self.state["step"] == self.job.last_step or (interval > 0 and self.state["step"] % interval == 0)

    def _save(self) -> None:
        self.trajectories.flush()
        self._saving = True  # a save that fails is not tried again
        self.checkpointing.save()
        self._saving = False
