"""The training loop that all trainers share: step, evaluate, log, save, and call the user's callbacks.

Resuming and branching happen before the first step, in `Checkpointing.start`.
"""

import copy
import logging
import math
import time
from contextlib import closing
from functools import partial
from typing import Any

from lightrft_like.config.importing import name_of
from lightrft_like.data.feed import Feed
from lightrft_like.data.validation import ValidatedRows, validate
from lightrft_like.distributed import watchdog
from lightrft_like.distributed.stopping import PeerFailed
from lightrft_like.errors import Interrupted, TrainingError, first_line
from lightrft_like.runs.files import Record
from lightrft_like.runs.folder import RunFolder
from lightrft_like.runs.monitor import Monitor
from lightrft_like.runs.progress import Display
from lightrft_like.runs.state import LoopState
from lightrft_like.runs.trajectories import TrajectoryWriter
from lightrft_like.trainers.checkpointing import Checkpointing
from lightrft_like.trainers.job import Trainer
from lightrft_like.trainers.plans import Plan

log = logging.getLogger(__name__)
_MAX_SKIPPED_STEPS = 3


class Loop:
    def __init__(self, trainer: Trainer, folder: RunFolder, plan: Plan) -> None:
        job = trainer.job
        self.trainer = trainer
        self.folder = folder
        self.callbacks = plan.callbacks
        self.config = job.config.run
        self.world = job.world
        self.timer = job.timer
        self.monitor = Monitor(folder.path, self.config.trackers)

        by_role = _validate_data(trainer)
        self.eval_rows = by_role["eval"].eval_rows(job.config.data.max_eval_rows) if job.eval else []
        self.feed = Feed(job.train, by_role["train"], job.world, self.config.seed, one_pass=not self.config.max_steps)
        self.state = LoopState(
            dropped_rows=by_role["train"].dropped,
            unlogged={"step": 0} if self.eval_rows else None,  # a run starts with an evaluation
            trainer=copy.deepcopy(trainer.state),
        )
        self.checkpointing = Checkpointing(trainer, folder, plan, self.state, by_role["train"], self.feed.order.size)
        self.trajectory_writer = TrajectoryWriter(folder.trajectories, self.config, job.world)
        self._unwritten_trajectories: list[Record] | None = None  # this rank's, of the last step
        self._is_saving = False  # a save that fails is not tried again

    def run(self) -> None:
        self.checkpointing.start()
        _log_parameters(self.trainer)
        with self.monitor:
            self.world.on_main(lambda: self.monitor.begin(resumed=self.state.step > 0))
            self._train()
        self.checkpointing.export()
        log.info("Done. The model is in %s, and its report in %s.", self.folder.model, self.monitor.page)

    def _train(self) -> None:
        display = Display(self.state.step, self.trainer.last_step, self.world.is_main)
        self.feed.position = self.state.position
        self.feed.dropped = self.state.dropped_rows
        with display.bar, self.world.stop.listen(), closing(self.feed):
            try:
                # The first evaluation, or the end of a step whose evaluation was interrupted.
                should_stop = self._finish_step(display, [])
                while not should_stop and self.state.step < self.trainer.last_step:
                    trajectories = self._step()
                    should_stop = self._finish_step(display, trajectories)
                self._save()
            except (Exception, SystemExit) as error:  # a signal and another rank's failure raise a SystemExit
                self._save_after_failure(error)
                raise

    def _step(self) -> list[Record]:
        """Train for one step, and record it in `state`. Returns this rank's trajectories."""
        state = self.state
        step = state.step + 1
        start = time.perf_counter()
        self.timer.reset()
        metrics, trajectories = self.trainer.step(step, self.feed)
        if ema := self.trainer.averages.get("ema"):
            ema.update()
        self._check_gradient(step, metrics)
        seconds = time.perf_counter() - start

        state.step = step
        state.position = self.feed.position
        state.dropped_rows = self.feed.dropped
        state.trainer = copy.deepcopy(self.trainer.state)
        state.unlogged = {
            "step": step,
            **metrics,
            "dropped_rows": state.dropped_rows,
            "step_seconds": seconds,
            "tokens_per_second": metrics["completion_tokens"] / seconds,
            **self.timer.seconds,
        }
        self._unwritten_trajectories = trajectories
        self.world.stop.weights_changed = False  # `state` describes the weights again, so they can be saved
        self._write_trajectories()
        return trajectories

    def _check_gradient(self, step: int, metrics: Record) -> None:
        """The optimizer skips an update whose gradient is not finite. Several such steps in a row end the run."""
        if math.isfinite(metrics.get("grad_norm", 0.0) + metrics.get("critic_grad_norm", 0.0)):
            self.state.skipped_steps = 0
            return
        self.state.skipped_steps += 1
        if self.state.skipped_steps >= _MAX_SKIPPED_STEPS:
            raise TrainingError(
                f"the gradient was not finite for {_MAX_SKIPPED_STEPS} steps; lower optim.learning_rate"
            )
        log.warning("Step %d skipped an update, because its gradient was not finite.", step)

    def _write_trajectories(self) -> None:
        if self._unwritten_trajectories is not None:
            self.trajectory_writer.add(self.state.step, self._unwritten_trajectories)
            self._unwritten_trajectories = None

    def _finish_step(self, display: Display, trajectories: list[Record]) -> bool:
        """Evaluate, log and save the last step, as far as each is due. Returns whether a callback ends the run."""
        state = self.state
        if state.unlogged is None:
            return False
        record = state.unlogged
        has_trained = state.step > state.first_step
        is_best = False
        self.checkpointing.forget_outdated_best()
        if self.eval_rows and (not has_trained or self._is_due(self.config.eval_every)):
            with self.timer.phase("eval"):
                record = record | self.trainer.evaluate(state.step, self.eval_rows)
            is_best = (
                has_trained and self.config.keep_best and self._update_best(self.trainer.checkpoint_metric(record))
            )

        record = self.checkpointing.mark_code_changes(record)
        self.world.on_main(lambda: self.folder.add_metrics(record))
        state.unlogged = None
        display.show(record, self.trainer.last_step)
        display.show_sample(record, trajectories)
        self.monitor.add(record)

        if is_best or self._is_due(self.config.save_every):
            self._save()
        if has_trained and self.callbacks:
            return self.world.on_main(lambda: self._call_callbacks(record))  # so all ranks get the same answer
        return False

    def _is_due(self, interval: int) -> bool:
        """The last step is always due. With an interval of 0, no other is."""
        step = self.state.step
        return step == self.trainer.last_step or (interval > 0 and step % interval == 0)

    def _update_best(self, score: float | None) -> bool:
        """Returns whether this step's evaluation is the best so far."""
        best = self.state.best
        if score is None or (best and not score > best["score"]):
            return False
        self.state.best = {"step": self.state.step, "score": score}
        return True

    def _call_callbacks(self, record: Record) -> bool:
        """Each is called, with its own copy of the metrics, even if an earlier one has asked to stop."""
        should_stop = False
        for callback in self.callbacks:
            name = name_of(callback)
            with watchdog.activity("main call", f"the callback {name}"):
                result = callback(copy.deepcopy(record))
            if result:
                log.info("The callback %s ends the run after step %d.", name.rpartition(":")[2], self.state.step)
                should_stop = True
        return should_stop

    def _save(self) -> None:
        self.trajectory_writer.flush()
        self._is_saving = True
        self.checkpointing.save()
        self._is_saving = False

    def _save_after_failure(self, error: BaseException) -> None:
        """Save the last whole step, if all ranks can still take part and none has changed its weights since.

        distributed/stopping.py describes how the ranks stop together.
        """
        world = self.world
        step = self.state.step
        failed_here = not isinstance(error, PeerFailed)
        if failed_here and (self._is_saving or world.stop.weights_changed):
            return
        if not world.stop_together(error, patient=step > 0):
            return
        ranks = world.gather((step, world.stop.weights_changed))
        if any(their_step != step or weights_changed for their_step, weights_changed in ranks):
            return
        try:
            self._write_trajectories()
            self.trajectory_writer.flush()
        except (Exception, PeerFailed) as write_error:  # the weights matter more
            log.warning("The trajectories of step %d may be missing.", step)
            if not world.stop_together(write_error):
                return
        try:
            self.checkpointing.save()
        except Exception as save_error:
            if isinstance(error, Interrupted):
                raise
            log.error("Step %d could not be saved: %s", step, first_line(save_error))  # `error` is the one to raise
            return
        world.stop.all_ranks_stopped = True
        if step:
            log.warning("Stopped after step %d. The same command resumes from there.", step)


def _validate_data(trainer: Trainer) -> dict[str, ValidatedRows]:
    """Check every row before a model is loaded. Returns what was found, by the data's role."""
    job = trainer.job
    by_role = {}
    for dataset in (job.train, job.eval, job.mixed):
        if dataset:
            by_role[dataset.role] = validate(dataset, job.world, partial(trainer.check_row, dataset.role))
    for role, result in by_role.items():
        trainer.check_data(role, result)
    if job.eval:
        by_role["train"].warn_of_overlap(by_role["eval"])
    return by_role


def _log_parameters(trainer: Trainer) -> None:
    for name, learner in trainer.learners.items():
        trained = sum(map(_parameter_count, learner.parameters.values()))
        total = sum(map(_parameter_count, learner.module.parameters()))
        model = "critic" if name == "critic" else "model"
        log.info("%s", f"Training {trained:,} of the {model}'s {total:,} parameters ({100 * trained / total:.3g}%).")


def _parameter_count(parameter: Any) -> int:
    if quantization := getattr(parameter, "quant_state", None):  # bitsandbytes packs two values into each byte
        return math.prod(quantization.shape)
    return getattr(parameter, "ds_numel", parameter.numel())  # ZeRO-3 leaves an empty tensor in a weight's place
