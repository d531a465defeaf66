"""`lightrft-like eval`: every row once, on any number of ranks, with its results in a new folder."""

import itertools
import json
import logging
import re
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightrft_like.config import DataConfig
from lightrft_like.config.base import shareable
from lightrft_like.config.defaults import response_limit
from lightrft_like.config.inference import EvalConfig, Inference
from lightrft_like.data.dataset import Dataset
from lightrft_like.data.encoding.encoder import Encoder
from lightrft_like.data.feed import batches_of
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.validation import validate
from lightrft_like.distributed import World, join
from lightrft_like.errors import UserError
from lightrft_like.evaluation.answers import AnswerEvaluator, JudgeEvaluator
from lightrft_like.evaluation.base import Evaluator, RowLines
from lightrft_like.evaluation.scores import ScoreEvaluator
from lightrft_like.rewards.model import is_scalar
from lightrft_like.runs import files
from lightrft_like.runs.files import Record
from lightrft_like.runs.progress import messages_shown
from lightrft_like.trainers.plans import EvalPlan
from lightrft_like.trainers.process_state import process_restored
from lightrft_like.trainers.setup import prompt_limit

log = logging.getLogger(__name__)
# The size of a rank's chunks. The engine's batch drains at the end of each, so only media makes them small.
_SAMPLES_AT_ONCE = 8192
_MEDIA_ROWS_AT_ONCE = 128
_BULKY_FIELDS = ("prompt", "media", "completion", "turns", "extras")  # written out, but not kept in memory
_PROGRESS_SECONDS = 15


@dataclass(frozen=True)
class Evaluation:
    output_dir: Path  # with samples.jsonl and summary.json
    summary: Record


def evaluate(inference: Inference, plan: EvalPlan, data: Any) -> Evaluation:
    with join(plan.config.strategy.timeout_minutes) as world, messages_shown(world.is_main), process_restored():
        for warning in inference.warnings:
            log.warning("%s", warning)
        log.info("Evaluating %s.", plan.config.model.path)
        with closing(_make_evaluator(inference, plan, data, world)) as evaluator:
            return _run(evaluator)


def _make_evaluator(inference: Inference, plan: EvalPlan, data: Any, world: World) -> Evaluator:
    pretrained = Pretrained(plan.config.model)
    scalar = is_scalar(pretrained.config)
    config = inference.config.model_copy(update={"rewards": plan.config.rewards})
    config = config.model_copy(update={"data": _with_trained_input(config.data, pretrained)})
    if config.data.judge:
        config.refuse_changed(("eval.instruction",), "on a judge, whose question is data.instruction")
    elif not scalar:
        config.refuse_changed(("data.instruction",), "without data.judge; eval.instruction adds to each question")
    encoder = Encoder(pretrained, config.data)
    if scalar:
        limit = prompt_limit(config, pretrained.context, 0)
        return ScoreEvaluator(config, Dataset("eval", data, encoder, "scores", limit, config.run.seed), world)

    rollout = config.rollout.model_copy(update={"max_new_tokens": response_limit(config, pretrained.context)})
    config = config.model_copy(update={"rollout": rollout})
    limit = prompt_limit(config, pretrained.context, rollout.max_new_tokens)
    dataset = Dataset("eval", data, encoder, "prompts", limit, config.run.seed)
    how = f"at a temperature of {rollout.eval_temperature:g}" if rollout.eval_temperature else "greedy"
    log.info("%d sample(s) a question, %s, of up to %d tokens.", rollout.group_size, how, rollout.max_new_tokens)
    evaluator_class = JudgeEvaluator if config.data.judge else AnswerEvaluator
    return evaluator_class(config, dataset, world, plan, inference.as_trained)


def _with_trained_input(data: DataConfig, pretrained: Pretrained) -> DataConfig:
    """A reward model or judge that was trained here is shown pairs as in training, unless `data` says otherwise."""
    stored = getattr(pretrained.config, "reward_input", None)
    if stored is None:
        return data
    scalar = is_scalar(pretrained.config)
    settings = stored | {"judge": not scalar} | data.model_dump(exclude_unset=True)
    if not (scalar or settings["judge"]):  # the user has asked for a judge to be evaluated as an ordinary model
        return data
    return DataConfig(**settings)


def _run(evaluator: Evaluator) -> Evaluation:
    config, world, dataset = evaluator.config, evaluator.world, evaluator.dataset
    validated = validate(dataset, world, evaluator.check_row)
    max_rows = config.data.max_eval_rows
    rows = validated.eval_rows(max_rows and max_rows * evaluator.rows_per_item)
    with evaluator.timer.phase("load"):
        evaluator.load(validated)

    folder = world.on_main(lambda: _new_folder(config))
    start = time.perf_counter()
    measured = _measure(evaluator, rows, bool(validated.samples), folder / "samples.jsonl")
    if not measured:
        raise UserError("data.eval has no usable rows")

    summary = {"model": config.model.path, **evaluator.summary(measured), **evaluator.logged_metrics()}
    summary["dropped_rows"] = validated.dropped + len(rows) - len(measured)
    summary["seconds"] = time.perf_counter() - start
    if len(dataset.source_ranges()) > 1:
        summary["sources"] = _summaries_by_source(evaluator, measured)
    summary["config"] = shareable(EvalConfig.used_settings(config.model_dump(mode="json")))
    world.on_main(lambda: files.write_text(folder / "summary.json", json.dumps(summary, indent=2) + "\n"))
    _warn(summary)
    return Evaluation(folder, summary)


def _measure(evaluator: Evaluator, rows: Sequence[int], has_media: bool, samples_file: Path) -> list[RowLines]:
    """Write each chunk's lines as soon as it is done. Every rank gets all lines back, without their text."""
    world = evaluator.world
    evaluator.on_finished = _Progress(len(rows[:: world.size]))
    rows_per_rank = (
        _MEDIA_ROWS_AT_ONCE if has_media else max(1, _SAMPLES_AT_ONCE // evaluator.config.rollout.group_size)
    )
    measured = []
    for groups in batches_of(evaluator.dataset, rows, rows_per_rank * world.size, world):
        chunk = sorted(world.concatenate(evaluator.measure(groups)), key=lambda lines: lines[0]["row"])
        if world.is_main:
            with samples_file.open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(line, default=str) + "\n" for lines in chunk for line in lines)
        for lines in chunk:
            measured.append([{key: line[key] for key in line if key not in _BULKY_FIELDS} for line in lines])
    return measured


def _summaries_by_source(evaluator: Evaluator, measured: list[RowLines]) -> list[Record]:
    summaries = []
    for name, row_range in evaluator.dataset.source_ranges():
        if rows := [lines for lines in measured if lines[0]["row"] in row_range]:
            summaries.append({"source": name, **evaluator.summary(rows)})
    return summaries


def _new_folder(config: EvalConfig) -> Path:
    """eval/NAME after the data's files, or NAME-2 and so on, so that nothing is overwritten."""
    stems = "-".join(Path(source.path).stem for source in config.data.eval)
    name = re.sub(r"[^\w-]+", "-", stems)[:80] or "data"
    parent = Path(config.run.output_dir).expanduser() / "eval"
    try:
        parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            folder = parent / (name if number == 1 else f"{name}-{number}")
            with suppress(FileExistsError):  # asking first would race with another evaluation
                folder.mkdir()
                break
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
        self.total = total
        self.done = 0
        self.shown_at = time.monotonic()

    def __call__(self, rows: int) -> None:
        self.done += rows
        if rows and self.done < self.total and time.monotonic() - self.shown_at > _PROGRESS_SECONDS:
            log.info("%d%% done.", 100 * self.done // self.total)
            self.shown_at = time.monotonic()
