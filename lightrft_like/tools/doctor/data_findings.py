"""What `doctor` finds in rows that a run would accept, but that would not teach what their author meant."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from lightrft_like.data.dataset import Dataset
from lightrft_like.data.encoding.encoder import Encoder
from lightrft_like.data.layouts.messages import text_of
from lightrft_like.data.types import Example
from lightrft_like.rewards.grading import keys_failing_themselves
from lightrft_like.rewards.loading import Reward

_REASONING_COLUMN = re.compile(r"reasoning|thinking|thought|rationale|(?<![a-z])cot(?![a-z])")
_LEAST_REASONING = 20  # characters; a shorter cell is a flag or a label


def data_findings(dataset: Dataset, rows: Sequence[int], rewards: Sequence[Reward], has_environment: bool) -> list[str]:
    """`rows` are those to look at, which may be a sample."""
    examples = {}
    for row in rows:
        example = dataset.example(row)
        if example and not example.recorded:  # a line of a run's trajectories has been through all this
            examples[row] = example
    findings: list[str] = []
    if dataset.task == "prompts":
        findings += _failing_keys(dataset, examples, rewards)
    if dataset.task != "supervised" and not has_environment:  # an environment may set the task itself
        findings += _alike_prompts(examples)
    if dataset.task in ("supervised", "replies"):
        findings += _untrained_reasoning(dataset, examples)
    return [f"data.{dataset.role}: {finding}" for finding in findings]


def _failing_keys(dataset: Dataset, examples: dict[int, Example], rewards: Sequence[Reward]) -> Iterator[str]:
    rows = list(examples)
    columns = [example.columns for example in examples.values()]
    answers = [cells.get("answer") for cells in columns]
    choices = [cells.get("choices") for cells in columns]
    for reward in rewards:
        if failing := keys_failing_themselves(reward.function, answers, choices, columns):
            yield (
                f"{len(failing)} of {len(rows)} answers earn nothing from '{reward.label}' even when given as they "
                f"stand, such as {answers[failing[0]]!r:.80} in {dataset.where(rows[failing[0]])}."
            )


def _alike_prompts(examples: dict[int, Example]) -> Iterator[str]:
    texts = Counter(repr(example.messages) for example in examples.values() if not example.all_media)
    count = max(texts.values(), default=0)
    if count > max(1, len(examples) / 2):
        yield (
            f"{count} of {len(examples)} rows have the very same prompt. If their questions are in another "
            "column, name it as data.columns.prompt."
        )


def _untrained_reasoning(dataset: Dataset, examples: dict[int, Example]) -> Iterator[str]:
    rows_with: dict[str, set[int]] = {}  # by problem
    for row, example in examples.items():
        for side in example.sides or [example]:
            for problem in _reasoning_problems(dataset.encoder, side):
                rows_with.setdefault(problem, set()).add(row)
    for problem, rows in rows_with.items():
        yield f"{len(rows)} of {len(examples)} rows {problem}. The first is {dataset.where(min(rows))}."


def _reasoning_problems(encoder: Encoder, example: Example) -> Iterator[str]:
    """Each completes the sentence "N of M rows ..."."""
    chat = encoder.chat
    trained = "".join(turn.completion for turn in encoder.trained_turns(example))
    reasonings = [text.strip() for text in map(chat.reasoning_of, example.messages) if text]
    for name in _unused_reasoning_columns(example, trained):
        yield f"have a column '{name}' that looks like reasoning and is not trained; name it as data.columns.reasoning"
    if any(reasoning not in trained for reasoning in reasonings):
        yield "have reasoning that is not trained, since its turn is context or has weight 0"
    if not encoder.is_chat(example):
        return
    if not reasonings and chat.thinks(encoder.template_kwargs(example)):
        yield (
            "have no reasoning while the template has thinking on, which teaches the model to skip it; "
            "see data.chat_template_kwargs"
        )
    if reasonings and chat.thinking_is_off(encoder.config.chat_template_kwargs):
        yield (
            "are trained with thinking on for their reasoning, and the result will have it off; "
            f"set data.chat_template_kwargs to {{{chat.reasoning.switch}: true}}"
        )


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
