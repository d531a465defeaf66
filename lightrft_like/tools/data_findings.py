"""What `doctor` finds in rows that a run would accept, but that would not teach what their author meant."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from lightrft_like.data.dataset import Dataset
from lightrft_like.data.layouts.messages import text_of
from lightrft_like.data.types import Example
from lightrft_like.rewards.grading import keys_failing_themselves
from lightrft_like.rewards.loading import Reward

_REASONING_COLUMN = re.compile(r"reasoning|thinking|thought|rationale|(?<![a-z])cot(?![a-z])")
_LEAST_REASONING = 20  # characters; a shorter cell is a flag or a label


def data_findings(dataset: Dataset, rows: Sequence[int], rewards: Sequence[Reward], has_environment: bool) -> list[str]:
    """`rows` are those to look at, which may be a sample."""
    examples = {row: example for row in rows if (example := dataset.example(row)) and not example.recorded}
    findings: list[str] = []
    if dataset.task == "prompts":
        findings += _failing_keys(dataset, examples, rewards)
    if dataset.task != "supervised" and not has_environment:  # an environment may set the task itself
        findings += _alike_prompts(examples)
    if dataset.task in ("supervised", "replies"):
        findings += _untrained_reasoning(dataset, examples)
    return [f"data.{dataset.role}: {finding}" for finding in findings]


def _failing_keys(dataset: Dataset, examples: dict[int, Example], rewards: Sequence[Reward]) -> Iterator[str]:
    rows, columns = list(examples), [example.columns for example in examples.values()]
    answers, choices = ([own.get(name) for own in columns] for name in ("answer", "choices"))
    for reward in rewards:
        if failing := keys_failing_themselves(reward.function, answers, choices, columns):
            yield (
                f"{len(failing)} of {len(rows)} answers earn nothing from '{reward.label}' even when given as they "
                f"stand, such as {answers[failing[0]]!r:.80} in {dataset.where(rows[failing[0]])}."
            )


def _alike_prompts(examples: dict[int, Example]) -> Iterator[str]:
    texts = Counter(repr(example.messages) for example in examples.values() if not example.all_media)
    for _, count in texts.most_common(1):
        if count > max(1, len(examples) / 2):
            yield (
                f"{count} of {len(examples)} rows have the very same prompt. If their questions are in another "
                "column, name it as data.columns.prompt."
            )


def _untrained_reasoning(dataset: Dataset, examples: dict[int, Example]) -> Iterator[str]:
    encoder, chat = dataset.encoder, dataset.encoder.chat
    rows_of: dict[str, set[int]] = {}
    for row, example in examples.items():
        for side in example.sides or [example]:
            turns = encoder.trained_turns(side)
            trained = "".join(turn.completion for turn in turns)
            reasonings = [text.strip() for message in side.messages if (text := chat.reasoning_of(message))]
            problems = [
                f"have a column '{name}' that looks like reasoning and is not trained; "
                "name it as data.columns.reasoning"
                for name in _unused_reasoning_columns(side, trained)
            ]
            if any(reasoning not in trained for reasoning in reasonings):
                problems.append("have reasoning that is not trained, since its turn is context or has weight 0")
            if encoder.is_chat(side) and not reasonings and chat.thinks(encoder.template_kwargs(side)):
                problems.append(
                    "have no reasoning while the template has thinking on, which teaches the model to skip it; "
                    "see data.chat_template_kwargs"
                )
            if reasonings and encoder.is_chat(side) and chat.thinking_is_off(encoder.config.chat_template_kwargs):
                problems.append(
                    "are trained with thinking on for their reasoning, and the result will have it off; "
                    f"set data.chat_template_kwargs to {{{chat.reasoning.switch}: true}}"
                )
            for problem in problems:
                rows_of.setdefault(problem, set()).add(row)
    for problem, rows in rows_of.items():
        yield f"{len(rows)} of {len(examples)} rows {problem}. The first is {dataset.where(min(rows))}."


def _unused_reasoning_columns(example: Example, trained: str) -> set[str]:
    shown = "".join(text_of(message["content"]) for message in example.messages) + trained
    return {
        str(name).lower()
        for name, cell in example.columns.items()
        if _REASONING_COLUMN.search(str(name).lower())
        and isinstance(cell, str)
        and len(cell) >= _LEAST_REASONING
        and cell.strip() not in shown
    }
