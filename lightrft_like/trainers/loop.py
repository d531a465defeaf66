"""The loop that all trainers share: check, resume, step, evaluate, log, save."""

import copy
import logging
import math
import time
from contextlib import closing
from functools import partial
from typing import Any

from lightrft_like.data.dataset import InvalidRow
from lightrft_like.data.feed import Feed
from lightrft_like.data.survey import survey
from lightrft_like.errors import Exhausted, Interrupted, TrainingError
from lightrft_like.runs.folder import Record, RunFolder
from lightrft_like.runs.monitor import Monitor
from lightrft_like.runs.progress import Display
from lightrft_like.runs.trajectories import TrajectoryWriter
from lightrft_like.trainers.checkpointing import Checkpointing
from lightrft_like.trainers.job import Trainer

log = logging.getLogger(__name__)
_MAX_SKIPPED_STEPS = 3


class Loop:
    def __init__(self, trainer: Trainer, folder: RunFolder) -> None:
        self.trainer, self.folder, self.job = trainer, folder, trainer.job
        job, config = self.job, self.job.config
        self.settings, self.world = config.run, job.world
        self.monitor = Monitor(folder.path, config.run.trackers)
        datasets = filter(None, (job.train, job.eval, job.mixed))
        surveys = {data.role: survey(data, job.world, partial(trainer.check_row, data.role)) for data in datasets}
        for role, found in surveys.items():
            trainer.check_data(role, found)
        self.survey = surveys["train"]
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
        self.checkpointing = Checkpointing(trainer, folder, surveys, self.state)
        self.trajectories = TrajectoryWriter(folder.trajectories, config.run, job.world)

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
            except (Interrupted, InvalidRow, Exhausted):  # all ranks raise these together, with no update half made
                self._save()
                log.warning("Stopped after step %d. The same command resumes from there.", state["step"])
                raise
        self._save()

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
        self.trajectories.add(step, trajectories)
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
        self.trajectories.flush()
        self.checkpointing.save()
