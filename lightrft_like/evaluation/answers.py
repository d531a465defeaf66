"""Evaluating a model that writes: its answers to questions, or its verdicts on pairs."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from statistics import fmean

from lightrft_like.algorithms.accuracy import mean_interval, pass_at
from lightrft_like.answers import read_verdict
from lightrft_like.config.inference import EvalConfig
from lightrft_like.data.dataset import Dataset
from lightrft_like.data.eval_prompts import appended, hides_choices, takes_instruction
from lightrft_like.data.layouts.rows import lettered, shuffled
from lightrft_like.data.types import Example, Group, Rollout, RowError
from lightrft_like.data.validation import ValidatedRows
from lightrft_like.distributed import World
from lightrft_like.engines.generator import Generator
from lightrft_like.errors import UserError, suggestion
from lightrft_like.evaluation.base import Evaluator, RowLines, estimate
from lightrft_like.experience.episodes import EpisodeRunner
from lightrft_like.experience.maker import ExperienceMaker
from lightrft_like.rewards import grading, maths, rules
from lightrft_like.rewards.loading import RewardFunction, resolve
from lightrft_like.rewards.matching.options import option_keys, options_of
from lightrft_like.rewards.scorer import Scorer
from lightrft_like.runs.files import Record
from lightrft_like.strategies import make_strategy
from lightrft_like.trainers.plans import EvalPlan
from lightrft_like.trainers.summaries import known_mean

_ASK_FOR_ANSWER = "Think step by step, and put the final answer in \\boxed{}."
_ASK_FOR_LETTER = "Think step by step, and put the letter of the right option in \\boxed{}."
_ASK_FOR_LETTER_ALONE = "Put the letter of the right option in \\boxed{}."
_VERDICT_NAMES = {1: "1", 0: "2", 0.5: "tie", None: None}
_POSITION_BIAS = {"1": 1, "2": -1, "tie": 0}


class AnswerEvaluator(Evaluator):
    """It generates and scores with training's experience maker, so both give the same figures."""

    def __init__(self, config: EvalConfig, dataset: Dataset, world: World, plan: EvalPlan, as_trained: bool) -> None:
        """`as_trained` says that the prompts are those of a training configuration, and must not be reworded."""
        super().__init__(config, dataset, world)
        config.refuse_changed(("eval.head", "eval.text_pair"), "on a model that writes")
        rewards = list(plan.rewards)
        if not (rewards or plan.environment):
            rewards = resolve("verdict" if config.data.judge else "accuracy")
        functions: dict[str, RewardFunction | None] = {"environment": None} if plan.environment else {}
        functions.update((reward.label, reward.function) for reward in rewards)
        self.grader_label = _deciding_reward(functions, config.eval.reward)
        self.grader = functions[self.grader_label]
        self.rewords = not (plan.rewards or plan.environment or as_trained)
        dataset.pose = self._reworded

        # Samples are drawn at `eval_temperature`. Some engines restrict `temperature` for the sake of its log-probs,
        # which are not used here. All rows of a chunk are submitted at once.
        rollout = config.rollout.model_copy(update={"temperature": 1.0, "prompts_per_step": 64})
        episodes = None
        if rollout.has_episodes:
            episodes = EpisodeRunner(rollout, dataset.encoder, plan.tools, plan.environment, dataset.limit)
            dataset.tools = episodes.tools.descriptions
        self.scorer = Scorer(rewards, with_environment=plan.environment is not None)
        strategy = make_strategy(config.strategy, config.model.precision, world)
        self.generator = Generator(config.model, rollout, self.pretrained, strategy, dataset.limit)
        self.experience_maker = ExperienceMaker(
            rollout,
            self.generator.engine,
            self.pretrained.chat,
            config.run.seed,
            world,
            self.scorer,
            episodes,
            self.timer.phase,
        )
        self.experience_maker.on_finished = lambda rows: self.on_finished(rows)
        self._logged: dict[str, list[float]] = defaultdict(list)

    def _reworded(self, example: Example) -> Example:
        """The question with its options listed, if it lacks them, and with the instruction on how to answer."""
        encoder = self.dataset.encoder
        if self.rewords and hides_choices(example) and encoder.is_chat(example) and not example.prefilled:
            example = self._with_options_listed(example)
        instruction = self.config.eval.instruction
        if instruction == "auto":
            instruction = self._default_instruction(example)
        return appended(encoder, example, f"\n\n{instruction}") if instruction else example

    def _with_options_listed(self, example: Example) -> Example:
        """They are shuffled, since such sets often store the right one first."""
        answer, choices = example.columns.get("answer"), example.columns["choices"]
        if problem := grading.key_problem(grading.accuracy, answer, choices, example.columns):
            raise RowError(problem)
        keys = option_keys(answer, options_of(choices), example.columns)
        if not keys or keys[0].index is None:
            return example
        choices, letter = shuffled(choices, keys[0].index, self.config.run.seed, example.prompt)
        example = appended(self.dataset.encoder, example, lettered(choices))
        return replace(example, columns=example.columns | {"choices": choices, "answer": letter})

    def _default_instruction(self, example: Example) -> str | None:
        if not (self.rewords and takes_instruction(self.dataset.encoder, example)):
            return None
        if self._kind(example) != "choice":
            return _ASK_FOR_ANSWER
        # A question about a clip or a picture seldom needs steps.
        return _ASK_FOR_LETTER_ALONE if example.media else _ASK_FOR_LETTER

    def _kind(self, example: Example) -> grading.Kind:
        """How the grader reads responses to this row."""
        answer, choices = example.columns.get("answer"), example.columns.get("choices")
        if self.grader is rules.choice:
            return "choice"
        if self.grader is rules.exact_match:
            return "text"
        if grading.key_problem(grading.accuracy, answer, None):
            return "text"  # a key that only the user's own reward can read
        if self.grader is maths.math and not choices:
            return "math"
        return grading.kind_of(answer, choices)

    def check_row(self, example: Example) -> None:
        if example.columns.get("answer") is None and "rejected" in example.columns and self.rewords:
            raise RowError("it is a preference pair, which needs a scalar reward model, or data.judge")
        self.scorer.check_row(example)

    def load(self, validated: ValidatedRows) -> None:
        self.scorer.check_columns(validated.columns, "eval")
        model = self.generator.load_model(self.world, validated.samples)
        self.scorer.load(self.world, self.config.data.media, self.pretrained.tokenizer)
        self.experience_maker.start(model)

    def close(self) -> None:
        self.experience_maker.close()

    def measure(self, groups: list[Group]) -> list[RowLines]:
        logged = self.experience_maker.make_for_eval(groups, self.config.rollout.group_size)
        for name, values in logged.items():
            self._logged[name] += values
        with self.timer.phase("reward"):  # the vote may need symbolic checks
            return [self._lines(group) for group in groups]

    def logged_metrics(self) -> Record:
        ranks = self.world.gather(dict(self._logged))
        names = sorted({name for logged in ranks for name in logged})
        return {f"logged/{name}": fmean(value for logged in ranks for value in logged.get(name, ())) for name in names}

    def _lines(self, group: Group) -> RowLines:
        example = group.example
        assert example is not None
        lines = []
        for index, rollout in enumerate(group.rollouts):
            line: Record = {
                "row": group.row,
                "sample": index,
                "prompt": group.prompt.text,
                "media": [media.absolute for media in example.media],
                "reference": example.columns.get("answer"),
                "completion": rollout.text,
                "answer": self._answer(rollout, example),
                "correct": self._is_correct(rollout.rewards[self.grader_label]),
                "reward": rollout.reward,
                "rewards": rollout.rewards,
                "tokens": rollout.num_trained_tokens,
                "finish_reason": rollout.finish_reason,
                "truncated": rollout.truncated,
            }
            if rollout.turns:
                line["turns"] = rollout.turns
            if rollout.extras:
                line["extras"] = rollout.extras
            lines.append(line)
        if len(lines) > 1:
            answers = [line["answer"] for line in lines]
            vote = grading.majority(answers, [bool(line["correct"]) for line in lines], self._kind(example))
            for line in lines:
                line["majority"] = vote
        return lines

    def _answer(self, rollout: Rollout, example: Example) -> str | None:
        if self.grader is rules.verdict:
            return _VERDICT_NAMES[read_verdict(rollout.text)]
        return grading.answer_in(rollout.text, self._kind(example), example.columns.get("choices"))

    def _is_correct(self, score: float | None) -> bool | None:
        """None if the score does not tell. An unscored sample is wrong, so that every row counts."""
        if score is None:
            return False
        if self.config.eval.threshold is not None:
            return score >= self.config.eval.threshold
        return bool(score) if score in (0, 1) else None

    def summary(self, rows: list[RowLines]) -> Record:
        lines = [line for row in rows for line in row]
        summary: Record = {
            "questions": len(rows),
            "samples_per_question": self.config.rollout.group_size,
            "graded_by": self.grader_label,
        }
        if all(line["correct"] is not None for line in lines):
            summary |= self._accuracies(rows)
        row_means = [known_mean(line["reward"] for line in row) for row in rows]
        scored_means = [mean for mean in row_means if mean is not None]
        summary["reward"] = known_mean(scored_means)
        if "accuracy" not in summary and (interval := mean_interval(scored_means)):
            summary["reward_interval"] = list(interval)
        for label in lines[0]["rewards"]:
            summary[f"reward/{label}"] = known_mean(line["rewards"][label] for line in lines)
        return summary | self._sample_statistics(lines)

    def _accuracies(self, rows: list[RowLines]) -> Record:
        samples = self.config.rollout.group_size
        correct = [sum(line["correct"] for line in row) for row in rows]
        figures = estimate("accuracy", [count / samples for count in correct])
        if samples > 1:
            powers_of_two = {2**power for power in range(samples.bit_length())}
            for k in sorted(powers_of_two | {samples}):
                figures |= estimate(f"pass@{k}", [pass_at(k, count, samples) for count in correct])
            figures |= estimate("majority", [row[0]["majority"] for row in rows])
        return figures

    def _sample_statistics(self, lines: list[Record]) -> Record:
        return {
            "truncated": fmean(line["truncated"] for line in lines),
            "unanswered": fmean(line["answer"] is None for line in lines),
            "unscored": sum(line["rewards"][self.grader_label] is None for line in lines),
            "completion_length": fmean(line["tokens"] for line in lines),
            "completion_tokens": sum(line["tokens"] for line in lines),
        }


class JudgeEvaluator(AnswerEvaluator):
    """Rows 2i and 2i + 1 are one pair in its two orders."""

    rows_per_item = 2

    def _lines(self, group: Group) -> RowLines:
        lines = super()._lines(group)
        tie = read_verdict(lines[0]["reference"]) == 0.5
        return [line | {"pair": group.row // 2, "swapped": bool(group.row % 2), "tie": tie} for line in lines]

    def summary(self, rows: list[RowLines]) -> Record:
        pairs = [list(orders) for _, orders in groupby(rows, lambda row: row[0]["pair"])]
        decided = [pair for pair in pairs if not pair[0][0]["tie"]]
        summary: Record = {"pairs": len(pairs), "ties": len(pairs) - len(decided)}
        summary |= estimate("accuracy", [fmean(map(_share_correct, pair)) for pair in decided])
        in_both_orders = [_share_correct(pair[0]) * _share_correct(pair[-1]) for pair in decided]
        summary |= estimate("accuracy_in_both_orders", in_both_orders)
        if summary["ties"]:
            summary |= estimate("accuracy_with_ties", [fmean(map(_share_correct, pair)) for pair in pairs])
        if self.config.rollout.group_size > 1:
            summary |= estimate("majority", [fmean(row[0]["majority"] for row in pair) for pair in decided])
        lines = [line for row in rows for line in row]
        summary["position_bias"] = known_mean(_POSITION_BIAS.get(line["answer"]) for line in lines)
        return summary | self._sample_statistics(lines)


def _share_correct(row: RowLines) -> float:
    return fmean(bool(line["correct"]) for line in row)


def _deciding_reward(functions: Mapping[str, RewardFunction | None], named: str | None) -> str:
    """The label of the reward that tells whether an answer is right. `named` is eval.reward."""
    if named:
        if named not in functions:
            raise UserError(f"eval.reward: the rewards are {list(functions)}.{suggestion(named, functions)}")
        return named
    for label, function in functions.items():
        if function in grading.GRADERS or len(functions) == 1:
            return label
    raise UserError(f"eval.reward: say which of {list(functions)} tells whether an answer is right")
