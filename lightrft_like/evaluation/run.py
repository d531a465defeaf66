"""`lightrft-like eval`: every row once, on any number of ranks, with its results in a new folder."""

import itertools
import json
import logging
import re
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightrft_like.config import DataConfig
from lightrft_like.config.base import shareable
from lightrft_like.config.defaults import response_limit
from lightrft_like.config.inference import EvalConfig, Inference, used_settings
from lightrft_like.data.dataset import Dataset
from lightrft_like.data.encoding.encoder import Encoder
from lightrft_like.data.feed import batches_of
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.validation import survey
from lightrft_like.distributed import World, join
from lightrft_like.distributed.phases import PhaseTimer
from lightrft_like.errors import UserError
from lightrft_like.evaluation.evaluators import Answers, Evaluator, Scores, Verdicts
from lightrft_like.rewards.model import is_scalar
from lightrft_like.runs import files
from lightrft_like.runs.folder import Record
from lightrft_like.runs.progress import messages_shown
from lightrft_like.strategies import make_strategy
from lightrft_like.trainers.job import Job
from lightrft_like.trainers.plans import Plan
from lightrft_like.trainers.process_state import process_restored
from lightrft_like.trainers.setup import prompt_limit

log = logging.getLogger(__name__)
# A rank's rows at a time. The engine runs half empty at the end of each such chunk, so only media makes them small.
_SAMPLES_AT_ONCE, _MEDIA_ROWS_AT_ONCE = 8192, 128
_BULK = ("prompt", "media", "completion", "turns", "extras")
_PROGRESS_SECONDS = 15


@dataclass(frozen=True)
class Evaluation:
    output_dir: Path  # with samples.jsonl and summary.json
    summary: Record


def evaluate(inference: Inference, plan: Plan, data: Any) -> Evaluation:
    with join(plan.config.strategy.timeout_minutes) as world, messages_shown(world.is_main), process_restored():
        for warning in inference.warnings:
            log.warning("%s", warning)
        log.info("Evaluating %s.", plan.config.model.path)
        with closing(_evaluator(inference, plan, data, world)) as evaluator:
            return _run(evaluator)


def _evaluator(inference: Inference, plan: Plan, data: Any, world: World) -> Evaluator:
    pretrained = Pretrained(plan.config.model)
    scalar = is_scalar(pretrained.config)
    config = inference.config.model_copy(update={"rewards": plan.config.rewards})
    if (stored := getattr(pretrained.config, "reward_input", None)) is not None:  # it is shown pairs as in training
        settings = stored | {"judge": not scalar} | config.data.model_dump(exclude_unset=True)
        config = config.model_copy(update={"data": DataConfig(**settings)}) if scalar or settings["judge"] else config
    if config.data.judge:
        config.refuse_changed(("eval.instruction",), "on a judge, whose question is data.instruction")
    elif not scalar:
        config.refuse_changed(("data.instruction",), "without data.judge; eval.instruction adds to each question")
    rollout = config.rollout
    if not scalar:
        rollout = rollout.model_copy(update={"max_new_tokens": response_limit(config, pretrained.context)})
        config = config.model_copy(update={"rollout": rollout})
    limit = prompt_limit(config, pretrained.context, 0 if scalar else rollout.max_new_tokens)
    task: Any = "scores" if scalar else "prompts"
    dataset = Dataset("eval", data, Encoder(pretrained, config.data), task, limit, config.run.seed)
    strategy = make_strategy(config.strategy, config.model.precision, world)
    job = Job(config, world, strategy, PhaseTimer(world.device), pretrained, dataset, dataset, dataset)
    if scalar:
        return Scores(job, config)
    how = f"at a temperature of {rollout.eval_temperature:g}" if rollout.eval_temperature else "greedy"
    log.info("%d sample(s) a question, %s, of up to %d tokens.", rollout.group_size, how, rollout.max_new_tokens)
    return (Verdicts if config.data.judge else Answers)(job, config, plan, inference.as_trained)


def _run(evaluator: Evaluator) -> Evaluation:
    config, world, dataset = evaluator.config, evaluator.job.world, evaluator.job.eval
    found = survey(dataset, world, evaluator.check_row)
    most = config.data.max_eval_rows and config.data.max_eval_rows * evaluator.rows_per_item
    rows = found.eval_rows(most)
    with evaluator.job.phase("load"):
        evaluator.load(found)
    folder, start = world.on_main(lambda: _new_folder(config)), time.perf_counter()
    evaluator.on_finished = _Progress(len(rows[:: world.size]))
    size = _MEDIA_ROWS_AT_ONCE if found.samples else max(1, _SAMPLES_AT_ONCE // config.rollout.group_size)
    measured: list[list[Record]] = []
    for groups in batches_of(dataset, rows, size * world.size, world):
        chunk = sorted(world.concatenate(evaluator.measure(groups)), key=lambda lines: lines[0]["row"])
        if world.is_main:
            with (folder / "samples.jsonl").open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(line, default=str) + "\n" for lines in chunk for line in lines)
        measured += [[{k: v for k, v in line.items() if k not in _BULK} for line in lines] for lines in chunk]
    if not measured:
        raise UserError("data.eval has no usable rows")
    summary = {"model": config.model.path, **evaluator.summary(measured)}
    summary |= {"dropped_rows": found.dropped + len(rows) - len(measured), "seconds": time.perf_counter() - start}
    if len(sources := dataset.source_ranges()) > 1:
        parts = [(name, [lines for lines in measured if lines[0]["row"] in span]) for name, span in sources]
        summary["sources"] = [{"source": name, **evaluator.summary(own)} for name, own in parts if own]
    summary["config"] = shareable(used_settings("eval", config.model_dump(mode="json")))
    world.on_main(lambda: files.write_text(folder / "summary.json", json.dumps(summary, indent=2) + "\n"))
    _warn(summary)
    return Evaluation(folder, summary)


def _new_folder(config: EvalConfig) -> Path:
    """Nothing is overwritten, and a run never looks into eval/."""
    name = re.sub(r"[^\w-]+", "-", "-".join(Path(source.path).stem for source in config.data.eval))[:80] or "data"
    parent = Path(config.run.output_dir).expanduser() / "eval"
    try:
        parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            try:
                (folder := parent / (name if number == 1 else f"{name}-{number}")).mkdir()
                break
            except FileExistsError:
                pass
    except OSError as error:
        raise UserError(f"run.output_dir: cannot write to '{parent}': {error.strerror}") from None
    return folder


def _warn(summary: Record) -> None:
    if "graded_by" in summary and "accuracy" not in summary:
        log.warning("'%s' gives values other than 0 and 1, so an accuracy needs eval.threshold.", summary["graded_by"])
    if summary["unscored"]:
        log.warning("%d could not be scored, and count as wrong.", summary["unscored"])
    if summary.get("truncated", 0) > 0.1:
        log.warning("%.0f%% of the answers were cut off; see rollout.max_new_tokens.", 100 * summary["truncated"])


class _Progress:
    def __init__(self, total: int) -> None:
        self.total, self.done, self.shown = total, 0, time.monotonic()

    def __call__(self, rows: int) -> None:
        self.done += rows
        if rows and self.done < self.total and time.monotonic() - self.shown > _PROGRESS_SECONDS:
            log.info("%d%% done.", 100 * self.done // self.total)
            self.shown = time.monotonic()
