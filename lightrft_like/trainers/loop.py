"""The loop that all trainers share: check, resume, step, evaluate, log, save."""

import ctypes
import logging
import math
import platform
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from lightrft_like.config import Config
from lightrft_like.data.dataset import Dataset
from lightrft_like.data.encoding import Encoder
from lightrft_like.data.order import Order
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.survey import survey
from lightrft_like.distributed import World, join
from lightrft_like.errors import TrainingError, UserError
from lightrft_like.runs.checkpoints import Checkpoints, read_state
from lightrft_like.runs.export import save_model
from lightrft_like.runs.folder import Record, RunFolder, read_records
from lightrft_like.runs.progress import Display, messages_shown
from lightrft_like.runs.report import write_report
from lightrft_like.strategies import make_strategy
from lightrft_like.trainers.job import Job, Trainer

log = logging.getLogger(__name__)
_MAX_SKIPPED_STEPS = 3


@dataclass(frozen=True)
class Result:
    output_dir: Path
    model_dir: Path
    metrics: list[Record]  # the lines of metrics.jsonl


def run(make_trainer: Callable[[Job], Trainer], config: Config, data: Any, eval_data: Any, supervised: bool) -> Result:
    folder = RunFolder(Path(config.run.output_dir).expanduser())
    with join(config.strategy.timeout_minutes) as world, messages_shown(world.is_main):
        try:
            world.on_main(lambda: folder.claim(config))
            Loop(make_trainer(_make_job(config, world, data, eval_data, supervised)), folder).run()
            return Result(folder.path, folder.model, world.on_main(lambda: read_records(folder.metrics)))
        finally:
            folder.release()


def _make_job(config: Config, world: World, data: Any, eval_data: Any, supervised: bool) -> Job:
    if data is None and not config.data.train:
        raise UserError("data.train is required")
    transformers.set_seed(config.run.seed % 2**32)
    pretrained = Pretrained(config.model)
    limit = _prompt_limit(config, pretrained.context, 0 if supervised else config.rollout.max_new_tokens)
    encoder = Encoder(pretrained, config.data)
    train, held_out = (Dataset(*given, encoder, supervised, limit) for given in (("train", data), ("eval", eval_data)))
    return Job(
        config, world, make_strategy(config.strategy, config.model.precision, world), pretrained, train, held_out
    )


def _prompt_limit(config: Config, context: int | None, new_tokens: int) -> int | None:
    wanted = config.data.max_prompt_tokens
    if context is None:
        return wanted
    if new_tokens >= context:
        raise UserError(f"rollout.max_new_tokens: {new_tokens} leaves no room in the model's context of {context}")
    if wanted and wanted + new_tokens > context:
        raise UserError(f"data.max_prompt_tokens: the model's context of {context} allows {context - new_tokens}")
    return wanted or context - new_tokens


class Loop:
    def __init__(self, trainer: Trainer, folder: RunFolder) -> None:
        self.trainer, self.folder, self.job = trainer, folder, trainer.job
        job, config = self.job, self.job.config
        self.settings, self.world = config.run, job.world
        self.checkpoints = Checkpoints(folder.checkpoints, config.run.keep_checkpoints, job.world)
        surveys = {data.role: survey(data, job.world, trainer.check_row) for data in (job.train, job.eval) if data}
        for role, found in surveys.items():
            trainer.check_data(role, found)
        self.survey = surveys["train"]
        self.eval_rows = np.concatenate(surveys["eval"].rows)[: config.data.max_eval_rows].tolist() if job.eval else []
        weights = [source.weight for source in job.train.sources if source.weight]
        self.order = Order(self.survey.rows, weights, config.run.seed, config.data.shuffle)
        job.last_step = config.run.max_steps or math.ceil(self.order.size / trainer.rows_per_step)
        self.state: dict[str, Any] = {
            "step": 0,
            "position": 0,  # rows drawn so far
            "dropped_rows": self.survey.dropped,
            "skipped_steps": 0,  # in a row, for a non-finite gradient
            "data_fingerprint": self.survey.fingerprint,
        }

    def run(self) -> None:
        job, world, state = self.job, self.world, self.state
        self._start()
        display = Display(state["step"], job.last_step, world.is_main)
        spans = self._spans()
        batches = job.groups(job.train, (self.order.take(*span) for span in self._spans()))
        with display.bar:
            if state["step"] == 0 and self.eval_rows:
                self._log({"step": 0, **self.trainer.evaluate(0, self.eval_rows)}, display)
            for step, (_, position) in enumerate(spans, state["step"] + 1):
                record = self._step(step, batches)
                state.update(step=step, position=position)
                if self.eval_rows and self._due(self.settings.eval_every):
                    record |= self.trainer.evaluate(step, self.eval_rows)
                self._log(record, display)
                if self._due(self.settings.save_every):
                    self.checkpoints.save({**state, "trainer": self.trainer.state}, self.trainer.learners)
                    world.on_main(lambda: write_report(self.folder))
        with self.trainer.learners["actor"].whole() as actor:
            world.on_main(lambda: save_model(actor.backbone.model, job.pretrained, self.folder.model))
        world.on_main(lambda: write_report(self.folder))
        log.info("Done. The model is in %s, and its curves in %s.", self.folder.model, self.folder.path / "report.html")

    def _start(self) -> None:
        checkpoint = self.checkpoints.latest()
        stored = read_state(checkpoint) if checkpoint else {}
        if stored and stored["data_fingerprint"] != self.survey.fingerprint:
            raise UserError(f"data.train: its prompts or answers have changed since {checkpoint}; use a new folder")
        if stored and stored["step"] > self.job.last_step:
            raise UserError(f"run.max_steps: {checkpoint} is already past step {self.job.last_step}")
        _keep_freed_memory()
        self.trainer.load(self.survey.samples)
        if checkpoint:
            log.info("Resuming from %s.", checkpoint)
            self.checkpoints.load(checkpoint, self.trainer.learners)
            self.trainer.state.update(stored["trainer"])
            self.state.update({key: stored[key] for key in self.state})
        self.world.on_main(lambda: self.folder.begin(self.job.config, self.state["step"]))

    def _spans(self) -> Any:
        """Where in the order each remaining step begins and ends. A single pass ends with a short step."""
        size, first = self.trainer.rows_per_step, self.state["position"]
        end = first + (self.job.last_step - self.state["step"]) * size
        end = end if self.settings.max_steps else min(end, self.order.size)
        return ((start, min(start + size, end)) for start in range(first, end, size))

    def _step(self, step: int, batches: Any) -> Record:
        job, state, start = self.job, self.state, time.perf_counter()
        job.seconds = {}
        with job.phase("data"):
            groups, dropped = next(batches)
        for complaint in dropped:
            log.warning("Dropped %s", complaint)
        state["dropped_rows"] += len(dropped)
        record, trajectories = self.trainer.step(step, groups)
        if self.settings.save_trajectories and (trajectories := self.world.concatenate(trajectories)):
            trajectories.sort(key=lambda trajectory: trajectory["group"])
            self.world.on_main(lambda: self.folder.add_trajectories(step, trajectories))
        finite = math.isfinite(record.get("grad_norm", 0.0) + record.get("critic_grad_norm", 0.0))
        state["skipped_steps"] = 0 if finite else state["skipped_steps"] + 1
        if state["skipped_steps"] >= _MAX_SKIPPED_STEPS:
            raise TrainingError(f"the gradient has not been finite for {_MAX_SKIPPED_STEPS} steps; lower the rate")
        if not finite:
            log.warning("Step %d skipped an update, because its gradient was not finite.", step)
        seconds = time.perf_counter() - start
        speed = {"step_seconds": seconds, "tokens_per_second": record["completion_tokens"] / seconds}
        return {"step": step, **record, "dropped_rows": state["dropped_rows"], **speed, **job.seconds}

    def _due(self, interval: int) -> bool:
        return self.state["step"] == self.job.last_step or (interval > 0 and self.state["step"] % interval == 0)

    def _log(self, record: Record, display: Display) -> None:
        self.world.on_main(lambda: self.folder.add_metrics(record))
        display.show(record)


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel at once, and every new activation then pays for its page faults."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 * 2**20)
        libc.mallopt(trim_threshold, 2**31 - 1)
