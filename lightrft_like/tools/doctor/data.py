"""A data set as the model will get it: its lengths, and its first row."""

import random
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from lightrft_like.data.dataset import Dataset
from lightrft_like.data.encoding.sequences import supervised_samples
from lightrft_like.data.feed import batches_of
from lightrft_like.data.types import Group, Prompt, Rollout, RowError
from lightrft_like.data.validation import ValidatedRows
from lightrft_like.distributed import World
from lightrft_like.tools.doctor.output import print_fact, print_line, print_quote, print_title

_MEASURED_ROWS = 1000
_MEASURED_MEDIA_ROWS = 32
_MAX_RECOMPUTATION = 3  # tokens computed for each token of the rows


@dataclass(frozen=True)
class DataReport:
    warnings: list[str]
    mean_prompt_tokens: float  # 0 if the rows are no prompts


def random_rows(validated: ValidatedRows, count: int) -> list[int]:
    """Up to `count` of the usable rows, in the file's order. They are the same each time."""
    rows = np.concatenate(validated.rows)
    chosen = random.Random(0).sample(range(len(rows)), min(count, len(rows)))
    return rows[sorted(chosen)].tolist()


def describe_data(dataset: Dataset, validated: ValidatedRows, world: World) -> DataReport:
    usable = sum(map(len, validated.rows))
    rows = random_rows(validated, _MEASURED_MEDIA_ROWS if validated.samples else _MEASURED_ROWS)
    lengths: dict[str, list[int]] = defaultdict(list)
    computed_tokens = 0
    row_tokens = 0
    for groups in batches_of(dataset, rows, 8, world):
        for group in groups:
            for name, values in _lengths(group, dataset).items():
                lengths[name] += values
            if dataset.task == "supervised":
                computed_tokens += _computed_tokens(group.prompt, group.rollouts)
                row_tokens += _tokens_as_one_sequence(group, dataset)

    dropped = f", and {validated.dropped:,} dropped" if validated.dropped else ""
    print_title(f"data.{dataset.role}: {usable:,} rows{dropped}")
    for name, values in lengths.items():
        percentiles = np.percentile(values, [0, 50, 90, 99, 100], method="higher")
        print_fact(name, "least {}, median {}, 90% {}, 99% {}, most {}".format(*percentiles))
    sampled = f" (lengths are of {len(rows)} random rows)" if len(rows) < usable else ""
    print_fact("limit", f"{dataset.limit or 'none'}{sampled}")

    warnings = []
    if validated.dropped > len(dataset) / 10:
        warnings.append(f"data.{dataset.role}: {validated.dropped} of {len(dataset)} rows are dropped.")
    if computed_tokens != row_tokens:
        ratio = computed_tokens / row_tokens
        print_fact("tokens computed", f"{ratio:.1f} times the rows' own, since the template rewrites earlier turns")
        if ratio > _MAX_RECOMPUTATION:
            warnings.append(
                f"data.{dataset.role}: the dialogues cost {ratio:.1f} times their own tokens, because the chat "
                "template rewrites earlier turns, so that each turn becomes a sequence with its whole history. "
                "See 'Which tokens are trained' in docs/chat-formats.md."
            )
    return DataReport(warnings, fmean(lengths.get("prompt tokens", [0])))


def _lengths(group: Group, dataset: Dataset) -> dict[str, list[int]]:
    if dataset.task == "prompts":
        return {"prompt tokens": [len(group.prompt.ids)]}
    totals = [len((rollout.context or group.prompt).ids) + len(rollout.tail) for rollout in group.rollouts]
    if dataset.task == "scores":  # the last id only marks where the score is read
        return {"tokens": [total - 1 for total in totals]}
    return {"tokens": totals, "trained tokens": [rollout.num_trained_tokens for rollout in group.rollouts]}


def _computed_tokens(prompt: Prompt, rollouts: list[Rollout]) -> int:
    """The shared prompt counts once."""
    contexts = [rollout.context for rollout in rollouts if rollout.context]
    return sum(len(part.ids) for part in (prompt, *contexts)) + sum(len(rollout.tail) for rollout in rollouts)


def _tokens_as_one_sequence(group: Group, dataset: Dataset) -> int:
    """The dialogue's length if the template left its earlier turns alone."""
    assert group.example is not None
    if len(group.rollouts) == 1:
        return _computed_tokens(group.prompt, group.rollouts)
    try:
        return _computed_tokens(*supervised_samples(dataset.encoder, group.example, single=True))
    except RowError:  # the job does not need that form; its longest sequence is the nearest thing
        return max(_lengths(group, dataset)["tokens"])


def show_first_row(dataset: Dataset, validated: ValidatedRows, world: World) -> None:
    first = int(np.concatenate(validated.rows)[0])
    for groups in batches_of(dataset, [first], 1, world):
        for group in groups:  # there is none if its media is unreadable and data.drop_invalid is set
            _show_row(dataset, group)


def _show_row(dataset: Dataset, group: Group) -> None:
    example = group.example
    assert example is not None
    print_title(f"The first row as the model will see it: {dataset.where(group.row)}")
    for side in example.sides or [example]:
        for text in dataset.texts(side):
            print_quote(text)
        for media in side.media:
            print_fact(media.kind, media.reference)
        print()
    if example.sides:
        print_fact("labels", f"{example.labels}, where 1 means that the first side wins")
    elif dataset.task == "prompts":
        note = ", with the media expanded" if example.media else ""
        print_fact("tokens", f"{len(group.prompt.ids)}{note}")
        print_fact("answer", f"{example.columns.get('answer')!r:.400}")
    if dataset.task == "scores":
        return
    for rollout in group.rollouts:
        ids = (rollout.context or group.prompt).ids + rollout.ids
        masked = zip(ids[-len(rollout.mask) :], rollout.mask, strict=True)  # the mask is aligned with the end
        print_line("It is trained on:")
        print_quote(dataset.encoder.tokenizer.decode([token for token, trained in masked if trained]))
