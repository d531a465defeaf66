"""What `eval` measures: answers to questions, a judge's verdicts, or a scalar model's order of pairs."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from statistics import fmean

from transformers.utils import cached_file

from lightrft_like.algorithms.accuracy import mean_interval, pass_at, share_interval
from lightrft_like.answers import read_verdict
from lightrft_like.config import RewardConfig
from lightrft_like.config.inference import EvalConfig
from lightrft_like.data.eval_prompts import appended, hides_choices, takes_instruction
from lightrft_like.data.layouts.rows import lettered, shuffled
from lightrft_like.data.types import Example, Group, Rollout, RowError
from lightrft_like.data.validation import Survey
from lightrft_like.engines.native.engine import NativeEngine
from lightrft_like.errors import UserError, suggestion
from lightrft_like.models.ilql import HEADS_FILE, with_heads
from lightrft_like.models.loading import ModelLoader
from lightrft_like.rewards import grading, maths, rules
from lightrft_like.rewards.loading import resolve
from lightrft_like.rewards.matching.options import option_keys, options_of
from lightrft_like.rewards.model import ModelReward
from lightrft_like.runs.folder import Record
from lightrft_like.strategies.ddp import Replicated
from lightrft_like.trainers.collecting import Collector
from lightrft_like.trainers.job import Job
from lightrft_like.trainers.plans import Plan
from lightrft_like.trainers.summaries import known_mean

log = logging.getLogger(__name__)
_STEPS = "Think step by step, and put the {} in \\boxed{{}}."
_LETTER = "Put the letter of the right option in \\boxed{}."


def _estimate(name: str, shares: Sequence[float]) -> Record:
    return {name: fmean(shares), f"{name}_interval": list(share_interval(shares))} if shares else {}


def _right_option(example: Example) -> int | None:
    answer, choices = example.columns.get("answer"), example.columns["choices"]
    if problem := grading.key_problem(grading.accuracy, answer, choices, example.columns):
        raise RowError(problem)
    keys = option_keys(answer, options_of(choices), example.columns)
    return keys[0].index if keys else None


class Evaluator(ABC):
    rows_per_item = 1

    def __init__(self, job: Job, config: EvalConfig) -> None:
        self.job, self.config = job, config
        self.on_finished: Callable[[int], None] = lambda rows: None

    def check_row(self, example: Example) -> None:  # noqa: B027 - optional
        """Raise RowError if it cannot be evaluated."""

    @abstractmethod
    def load(self, survey: Survey) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def measure(self, groups: list[Group]) -> list[list[Record]]:
        """Each row's lines of samples.jsonl. All ranks call it together."""

    @abstractmethod
    def summary(self, rows: list[list[Record]]) -> Record:
        """From those lines, less their text."""


class Answers(Evaluator):
    def __init__(self, job: Job, config: EvalConfig, plan: Plan, as_trained: bool) -> None:
        super().__init__(job, config)
        config.refuse_changed(("eval.head", "eval.text_pair"), "on a model that writes")
        default = [] if plan.environment else resolve("verdict" if config.data.judge else "accuracy")
        rewards, options = list(plan.rewards) or default, config.eval
        functions = dict.fromkeys(["environment"] * bool(plan.environment)) | {r.label: r.function for r in rewards}
        graders = [label for label, function in functions.items() if function in grading.GRADERS]
        if len(functions) > 1 and not (options.reward or graders):
            raise UserError(f"eval.reward: say which of {list(functions)} tells whether an answer is right")
        self.label = options.reward or [*graders, *functions][0]
        if self.label not in functions:
            raise UserError(f"eval.reward: the rewards are {list(functions)}.{suggestion(self.label, functions)}")
        self.grader = functions[self.label]
        self.instructs = not (plan.rewards or plan.environment or as_trained)
        job.eval.pose = self._posed
        self.guided = bool(cached_file(config.model.path, HEADS_FILE, _raise_exceptions_for_missing_entries=False))
        if self.guided and config.rollout.engine not in ("auto", "native"):
            raise UserError("rollout.engine: only `native` guides a result of `ilql` by its values")
        # No log-prob is used, so the training temperature restricts no engine; all rows of a chunk wait at once.
        sampling = {"temperature": 1.0, "prompts_per_step": 64} | ({"engine": "native"} if self.guided else {})
        job.config = config.model_copy(update={"rollout": config.rollout.model_copy(update=sampling)})
        self.collector = Collector(job, rewards, plan.tools, plan.environment)
        self.collector.maker.on_finished = lambda rows: self.on_finished(rows)

    def _posed(self, example: Example) -> Example:
        encoder, instruction, options = self.job.eval.encoder, self.config.eval.instruction, None
        if self.instructs and hides_choices(example) and encoder.is_chat(example) and not example.prefilled:
            options = example.columns["choices"]
            if (right := _right_option(example)) is not None:
                options, label = shuffled(options, right, self.config.run.seed, example.prompt)
                example = appended(encoder, example, lettered(options))
                example = replace(example, columns=example.columns | {"choices": options, "answer": label})
        if instruction == "auto":
            if not (self.instructs and takes_instruction(encoder, example)):
                return example
            instruction = _STEPS.format("final answer")
            if self._kind(example) == "choice":  # a question about a clip or a picture is seldom one of steps
                instruction = _LETTER if example.media else _STEPS.format("letter of the right option")
        return appended(encoder, example, f"\n\n{instruction}") if instruction else example

    def _kind(self, example: Example) -> grading.Kind:
        if self.grader is rules.exact_match or self.grader is rules.choice:
            return "choice" if self.grader is rules.choice else "text"
        if grading.key_problem(grading.accuracy, example.columns.get("answer"), None):
            return "text"  # a key that only the user's own reward can read
        kind = grading.kind_of(example.columns.get("answer"), example.columns.get("choices"))
        return "math" if self.grader is maths.math and not example.columns.get("choices") else kind

    def check_row(self, example: Example) -> None:
        if example.columns.get("answer") is None and "rejected" in example.columns and self.instructs:
            raise RowError("it is a preference pair, which needs a scalar reward model, or data.judge")
        self.collector.scorer.check_row(example)

    def load(self, survey: Survey) -> None:
        job, config = self.job, self.config
        self.collector.scorer.check_columns(survey.columns, "eval")
        actor = ModelLoader(config.model, job.pretrained, survey.samples, job.world).actor(job.strategy.dtype)
        rests = not isinstance(self.collector.engine, NativeEngine)  # the others have a copy of their own
        strategy = Replicated(
            config.strategy.model_copy(update={"offload_reference": rests}), job.world, job.strategy.dtype
        )
        self.collector.start(strategy.frozen(with_heads(actor, job.pretrained.path, None, learns=False)))

    def close(self) -> None:
        self.collector.close()

    def measure(self, groups: list[Group]) -> list[list[Record]]:
        collector = self.collector
        with self.job.phase("sample"), collector.engine.awake(collector.actor):
            collector.maker.sample_once(groups, self.config.rollout.group_size)
        with self.job.phase("reward"):
            collector.scorer.score(groups, 0, 0)
            return [self._lines(group) for group in groups]

    def _lines(self, group: Group) -> list[Record]:
        example = group.example
        assert example is not None
        lines: list[Record] = [
            {
                "row": group.row,
                "sample": member,
                "prompt": group.prompt.text,
                "media": [media.absolute for media in example.media],
                "reference": example.columns.get("answer"),
                "completion": rollout.text,
                "answer": self._answer(rollout, example),
                "correct": self._is_right(rollout.rewards[self.label]),
                "reward": rollout.reward,
                "rewards": rollout.rewards,
                "tokens": rollout.trained,
                "finish_reason": rollout.finish_reason,
                "truncated": rollout.truncated,
                **({"turns": rollout.turns} if rollout.turns else {}),
                **({"extras": rollout.extras} if rollout.extras else {}),
            }
            for member, rollout in enumerate(group.rollouts)
        ]
        if len(lines) > 1:
            answers, right = [line["answer"] for line in lines], [bool(line["correct"]) for line in lines]
            vote = grading.majority(answers, right, self._kind(example))
            lines = [line | {"majority": vote} for line in lines]
        return lines

    def _answer(self, rollout: Rollout, example: Example) -> str | None:
        if self.grader is rules.verdict:
            return {1: "1", 0: "2", 0.5: "tie", None: None}[read_verdict(rollout.text)]
        return grading.answer_in(rollout.text, self._kind(example), example.columns.get("choices"))

    def _is_right(self, value: float | None) -> bool | None:
        """None if the value does not tell. An unscored sample is wrong, so that every row counts."""
        if (threshold := self.config.eval.threshold) is not None:
            return value is not None and value >= threshold
        return bool(value) if value in (None, 0, 1) else None

    def summary(self, rows: list[list[Record]]) -> Record:
        lines, size = [line for own in rows for line in own], self.config.rollout.group_size
        summary: Record = {"questions": len(rows), "samples_per_question": size, "graded_by": self.label}
        if all(line["correct"] is not None for line in lines):
            right = [sum(line["correct"] for line in own) for own in rows]
            summary |= _estimate("accuracy", [count / size for count in right])
            for k in sorted({size, *(2**power for power in range(size.bit_length()))}) if size > 1 else ():
                summary |= _estimate(f"pass@{k}", [pass_at(k, count, size) for count in right])
            if size > 1:
                summary |= _estimate("majority", [own[0]["majority"] for own in rows])
        means = [mean for own in rows if (mean := known_mean(line["reward"] for line in own)) is not None]
        summary["reward"] = known_mean(means)
        if "accuracy" not in summary and (interval := mean_interval(means)):
            summary["reward_interval"] = list(interval)
        summary |= {
            f"reward/{name}": known_mean(line["rewards"][name] for line in lines) for name in lines[0]["rewards"]
        }
        return summary | self._of_samples(lines)

    def _of_samples(self, lines: list[Record]) -> Record:
        return {
            "truncated": fmean(line["truncated"] for line in lines),
            "unanswered": fmean(line["answer"] is None for line in lines),
            "unscored": sum(line["rewards"][self.label] is None for line in lines),
            "completion_length": fmean(line["tokens"] for line in lines),
            "completion_tokens": sum(line["tokens"] for line in lines),
        }


class Verdicts(Answers):
    """Rows 2i and 2i + 1 are one pair in its two orders."""

    rows_per_item = 2

    def _lines(self, group: Group) -> list[Record]:
        lines = super()._lines(group)
        tie = read_verdict(lines[0]["reference"]) == 0.5
        return [line | {"pair": group.row // 2, "swapped": bool(group.row % 2), "tie": tie} for line in lines]

    def summary(self, rows: list[list[Record]]) -> Record:
        pairs = [list(orders) for _, orders in groupby(rows, lambda own: own[0]["pair"])]
        shares = [[fmean(bool(line["correct"]) for line in own) for own in orders] for orders in pairs]
        decided = [both for both, orders in zip(shares, pairs, strict=True) if not orders[0][0]["tie"]]
        lines, leanings = [line for own in rows for line in own], {"1": 1, "2": -1, "tie": 0}
        summary: Record = {"pairs": len(pairs), "ties": len(pairs) - len(decided)}
        summary |= _estimate("accuracy", [fmean(both) for both in decided])
        summary |= _estimate("accuracy_in_both_orders", [both[0] * both[-1] for both in decided])
        if summary["ties"]:
            summary |= _estimate("accuracy_with_ties", [fmean(both) for both in shares])
        if self.config.rollout.group_size > 1:
            votes = [[own[0]["majority"] for own in orders] for orders in pairs if not orders[0][0]["tie"]]
            summary |= _estimate("majority", [fmean(both) for both in votes])
        summary["position_bias"] = known_mean(leanings.get(line["answer"]) for line in lines)
        return summary | self._of_samples(lines)


class Scores(Evaluator):
    def __init__(self, job: Job, config: EvalConfig) -> None:
        super().__init__(job, config)
        unused = ("rewards", "rollout.", "eval.instruction", "eval.reward", "eval.threshold", "data.judge")
        config.refuse_changed((*unused, "model.adapter", "model.load_in_4bit"), "on a scalar reward model")
        options = config.eval.model_dump(include={"head", "text_pair"})
        self.model = ModelReward(
            RewardConfig(name="model", path=config.model.path, precision=config.model.precision, **options)
        )
        self.model.model_config, self.model.pretrained = config.model, job.pretrained
        self.model.rests, self.model.max_tokens_per_batch = False, config.strategy.max_tokens_per_batch

    def load(self, survey: Survey) -> None:
        self.model.load(self.job.world, self.config.data.media, None)
        heads = list(self.job.pretrained.config.id2label.values())
        self.heads = {name: index for index, name in enumerate(heads) if name in survey.labels and len(heads) > 1}
        if not (self.heads or "preference" in survey.labels):
            raise UserError(f"data.eval has the labels {sorted(survey.labels)}, and the model has the heads {heads}")

    def close(self) -> None:
        self.model.close()

    def measure(self, groups: list[Group]) -> list[list[Record]]:
        sides = [group.example.sides for group in groups if group.example]
        with self.job.phase("reward"):
            outputs = self.model.outputs_for(sides, groups) if groups else []
        self.on_finished(len(groups))
        lines = []
        for group, both in zip(groups, zip(outputs[::2], outputs[1::2], strict=True), strict=True):
            scores = {
                name: [None if side is None else side[indices].sum().item() for side in both]
                for name, indices in ({"reward": self.model.outputs} | self.heads).items()
            }
            lines.append([{"row": group.row, "labels": group.labels, "scores": scores}])
        return lines

    def summary(self, rows: list[list[Record]]) -> Record:
        lines = [line for (line,) in rows]

        def agreements(score: str, aspect: str) -> list[float]:
            """Equal scores are half right, and a pair that did not fit is wrong."""
            decided = [(line["scores"][score], line["labels"].get(aspect)) for line in lines]
            return [
                0.0 if None in (a, b) else 0.5 if a == b else float((a > b) == label)
                for (a, b), label in decided
                if label in (0, 1)
            ]

        overall = [line["scores"]["reward"] for line in lines]
        summary: Record = {"pairs": len(lines), "ties": sum(line["labels"].get("preference") == 0.5 for line in lines)}
        summary |= _estimate("accuracy", agreements("reward", "preference"))
        for head in self.heads:
            summary |= _estimate(f"accuracy/{head}", agreements(head, head))
        summary["equal_scores"] = sum(a == b and a is not None for a, b in overall)
        return summary | {"unscored": sum(None in both for both in overall)}
