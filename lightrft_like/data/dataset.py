"""All rows of one role (train or eval), read lazily and named in errors."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from lightrft_like.config import Source
from lightrft_like.data.encoding.encoder import Encoder
from lightrft_like.data.encoding.pairs import pair_example, pair_samples
from lightrft_like.data.encoding.recorded import is_recorded, recorded_example, recorded_samples, reward_of
from lightrft_like.data.encoding.sequences import supervised_samples
from lightrft_like.data.encoding.splicing import spliced
from lightrft_like.data.eval_prompts import check_choices
from lightrft_like.data.files.sources import open_object, open_source
from lightrft_like.data.files.tables import Table
from lightrft_like.data.layouts.pair_formats import PairTable
from lightrft_like.data.layouts.rows import Layouts
from lightrft_like.data.types import Example, Group, Prompt, Row, RowError, Task
from lightrft_like.errors import UserError


class InvalidRow(UserError):
    """A RowError with its file and row."""


@dataclass(frozen=True)
class _Part:
    """One file of a source, or a source that is not made of files."""

    table: Table
    source: int  # the index of its source
    split: str | None  # the value that a row's `split` column must have


class Dataset:
    def __init__(self, role: str, given: Any, encoder: Encoder, task: Task, limit: int | None, seed: int = 0) -> None:
        """`given` is the caller's own data, or None for the configuration's."""
        self.role = role
        self.encoder = encoder
        self.task = task
        self.limit = limit  # on the tokens of a prompt, or of a whole supervised row
        self.config = encoder.config
        self.tools: list[Any] | None = None  # descriptions that replace the rows' own
        self.one_sequence = False  # for a trainer that gives a whole row one reward
        self.pose: Callable[[Example], Example] | None = None  # rewords each question
        self._pairs = (self.config.judge and role != "mixed") or task in ("replies", "scores")
        kinds = set(encoder.pretrained.preprocessors)
        self.layouts = Layouts(self.config, task == "supervised" and not self._pairs, kinds, seed, encoder.has_template)
        self.sources: Sequence[Source] = getattr(self.config, role) if given is None else []
        self._parts: list[_Part] = []
        if given is not None:
            self._parts.append(_Part(open_object(given, role, "data" if role == "train" else "eval_data"), 0, None))
        header_columns = self.layouts.prompt_columns  # by which the header row of a CSV file is found
        if self._pairs:
            header_columns += ("chosen", "chosen_messages")
        for index, source in enumerate(self.sources):
            tables, split = open_source(
                source, role, header_columns, self.layouts.answer_columns, self.config.reading_rules
            )
            self._parts += [_Part(table, index, split) for table in tables]
        if self._pairs:
            self._parts = [replace(part, table=PairTable(part.table, self.config.judge)) for part in self._parts]
        self._starts = [0, *itertools.accumulate(len(part.table) for part in self._parts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __bool__(self) -> bool:
        return bool(self._parts)

    @property
    def tables(self) -> list[Table]:
        """The rows as they are stored, before any of them is read as a conversation or a pair."""
        return [part.table.table if isinstance(part.table, PairTable) else part.table for part in self._parts]

    def source_ranges(self) -> list[tuple[str, range]]:
        """Each source's name and rows."""
        ranges = []
        for _, members in itertools.groupby(enumerate(self._parts), key=lambda item: item[1].source):
            indices = [index for index, _ in members]
            rows = range(self._starts[indices[0]], self._starts[indices[-1] + 1])
            ranges.append((self._parts[indices[0]].table.name, rows))
        return ranges

    def where(self, row: int) -> str:
        part, index = self._locate(row)
        return part.table.where(index)

    @contextmanager
    def naming(self, row: int) -> Iterator[None]:
        try:
            yield
        except RowError as error:
            raise InvalidRow(f"{self.where(row)}: {error}") from error

    def example(self, row: int) -> Example | None:
        """None for a row of another split, and for a pair that this task has no use for."""
        part, index = self._locate(row)
        with self.naming(row):
            columns = part.table.row(index)
            if part.split and not _is_in_split(columns, part.split):
                return None
            if isinstance(part.table, PairTable):
                pair, swapped = part.table.pair(index, columns, self.layouts)
                return None if pair is None else pair_example(self.encoder, pair, self.task, swapped)
            if is_recorded(columns):
                return self._adapted(recorded_example(columns))
            return self._adapted(self.layouts.example(columns, part.table.base))

    def _adapted(self, example: Example) -> Example | None:
        """With the job's filter, wording and tools."""
        if self.config.min_reward is not None and self.role == "train":
            reward = reward_of(example)
            return example if reward is not None and reward >= self.config.min_reward else None
        if self.pose:
            example = self.pose(example)
        if self.task == "prompts" and self.layouts.refuses_clashes:
            check_choices(example)
        return replace(example, tools=self.tools) if self.tools else example

    def group(self, row: int, slot: int = 0) -> Group:
        """The row with its media decoded and processed; for offline training, with its rollouts."""
        example = self.example(row)
        assert example is not None
        with self.naming(row):
            if example.recorded and self.task in ("supervised", "replies"):
                prompt, rollouts = recorded_samples(self.encoder, example)
            elif example.sides:
                prompt, rollouts = pair_samples(self.encoder, example.sides, self.task == "scores")
            elif self.task == "supervised":
                prompt, rollouts = supervised_samples(self.encoder, example, self.one_sequence)
            else:
                prompt, rollouts = self.encoder.prompt(self.encoder.render(example), example.media), []
            lengths = [len((r.context or prompt).ids) + len(r.ids) - 1 for r in rollouts]
            self.check_length(max(lengths, default=len(prompt.ids)), bool(prompt.media))
        return Group(prompt, rollouts, row, slot, example, labels=example.labels, margin=example.margin)

    def texts(self, example: Example) -> list[str]:
        """The text of each sequence that the model would get for the row, or for one side of a pair."""
        if self.task == "scores":
            return [self.encoder.transcript(example)]
        if self.task == "prompts" or example.recorded:
            return [self.encoder.render(example)]
        turns = self.encoder.trained_turns(example, append_only=self.one_sequence or self.task == "replies")
        texts = [turn.context + turn.completion for turn in turns]
        return [text for text, later in zip(texts, [*texts[1:], ""], strict=True) if not later.startswith(text)]

    def restored(self, row: int, stripped: Prompt) -> Prompt:
        """A prompt or a rollout's context, with the media that it left on another rank or in an earlier step."""
        if not stripped.pieces:
            group = self.group(row)
            contexts = (rollout.context for rollout in group.rollouts if rollout.context)
            return next((context for context in contexts if context.ids == stripped.ids), group.prompt)
        example = self.example(row)
        assert example is not None
        return spliced(self.encoder, stripped.pieces, example.media, stripped.added)

    def check_length(self, tokens: int, with_media: bool) -> None:
        if tokens == 0:
            raise RowError("the prompt has no tokens")
        if self.limit is not None and tokens > self.limit:
            raise self.too_long(str(tokens), with_media)

    def too_long(self, count: str, with_media: bool = False) -> RowError:
        remedy = "lower rollout.max_new_tokens, which shares the context with it, " if self.task == "prompts" else ""
        return RowError(
            f"it has {count} tokens{' with its media' if with_media else ''}, and the limit is {self.limit}; "
            f"shorten it, {remedy}raise data.max_prompt_tokens if the model allows, or set data.drop_invalid"
        )

    def _locate(self, row: int) -> tuple[_Part, int]:
        index = bisect.bisect_right(self._starts, row) - 1
        return self._parts[index], row - self._starts[index]


def _is_in_split(row: Row, split: str) -> bool:
    values = [value for name, value in row.items() if str(name).strip().lower() == "split"]
    if not values:
        raise RowError(f"split '{split}' was asked for, but there is no 'split' column")
    return str(values[0]).strip().lower() == split.lower()
