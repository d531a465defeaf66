"""One pass over the rows before the model loads, so that bad input is refused before it can cost a run."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np

from lightrft_like.data.dataset import Dataset, InvalidRow
from lightrft_like.data.files import rules_1
from lightrft_like.data.files.limits import checked_text
from lightrft_like.data.files.splits import choose_values
from lightrft_like.data.fingerprints import rank_share
from lightrft_like.data.layouts.cells import is_blank
from lightrft_like.data.lengths import text_tokens_of
from lightrft_like.data.media.decoding import stored_size
from lightrft_like.data.types import Example, MediaKind, Prompt
from lightrft_like.distributed import World
from lightrft_like.errors import UserError

log = logging.getLogger(__name__)
_MEASURED_ROWS = 4  # rows with the largest files, per kind of media, that are processed to learn what an item costs
_SIZE_MARGIN = 4  # a file's size only hints at its tokens, so a row is processed now if this multiple would not fit
_SHOWN_ERRORS = 5
_MOST_ERRORS = 1000


@dataclass
class ValidatedRows:
    rows: list[np.ndarray]  # per source, those that can be used
    dropped: int
    columns: set[str]
    labels: set[str]  # the aspects in which pairs are compared
    samples: list[Prompt]  # a small prompt for each kind of media, for the start-up probe
    contents: np.ndarray  # [all rows] uint64: equal for rows that hold the same, or 0 if that is not known
    reading_rules: int

    def eval_rows(self, most: int | None) -> list[int]:
        """The first `most` rows of each source."""
        if self.reading_rules == 1:  # which counted them over all sources
            return np.concatenate(self.rows)[:most].tolist()
        return [row for source in self.rows for row in source[:most].tolist()]

    def warn_of_overlap(self, held_out: "ValidatedRows") -> None:
        """It is no error, since scoring the training rows is a usual first check that a model can learn at all."""
        evaluated = held_out.contents[np.concatenate(held_out.rows)]
        trained = self.contents[np.concatenate(self.rows)]
        if shared := int(np.isin(evaluated[evaluated != 0], trained).sum()):
            log.warning(
                "%d of the %d rows in data.eval are trained on too, so they are not held out.", shared, len(evaluated)
            )


@dataclass
class _Findings:
    """Of one rank's share of the rows. Per-row facts are in arrays, to keep large sets small."""

    usable: np.ndarray  # [rows] bool
    contents: np.ndarray  # [rows], as in ValidatedRows
    splits: np.ndarray  # [rows]: the number of the row's value in `split_values`
    split_values: dict[str, int] = field(default_factory=dict)  # of the `split` column; "" stands for none
    errors: dict[int, str] = field(default_factory=dict)
    columns: set[str] = field(default_factory=set)
    labels: set[str] = field(default_factory=set)
    origins: set[tuple[str, str]] = field(default_factory=set)  # (role, column)
    smallest: dict[MediaKind, tuple[int, int]] = field(default_factory=dict)  # (bytes, row)


def validate(dataset: Dataset, world: World, check: Callable[[Example], None]) -> ValidatedRows:
    """`check` may raise RowError for what only the trainer knows, such as a reward's missing column."""
    share = rank_share(len(dataset), world)
    findings = world.gather(_inspect(dataset, share, check))
    errors = [message for found in findings for _, message in sorted(found.errors.items())]
    usable = np.concatenate([found.usable for found in findings])
    listing = "\n".join(errors[:_SHOWN_ERRORS])
    if len(errors) > _SHOWN_ERRORS:
        at_least = "at least " if any(_gives_up(dataset, found) for found in findings) else ""
        listing += f"\n... and {at_least}{len(errors) - _SHOWN_ERRORS} more rows"
    if errors and not (dataset.config.drop_invalid and usable.any()):
        raise UserError(listing)
    if errors:
        log.warning("Dropped %d of %d %s rows:\n%s", len(errors), len(dataset), dataset.role, listing)
    rows = _rows_of_role(dataset, usable, findings)
    columns = set().union(*(found.columns for found in findings))
    if dataset.role == "train":
        _report_columns(dataset, set().union(*(found.origins for found in findings)))
    smallest: dict[MediaKind, tuple[int, int]] = {}
    for kind, item in (item for found in findings for item in found.smallest.items()):
        smallest[kind] = min(item, smallest.get(kind, item))
    if dataset.layouts.kinds and not smallest:
        log.warning("data.%s has no media, so the model sees text only; data.columns can name a column.", dataset.role)
    samples = [dataset.group(row).prompt for row in sorted({row for _, row in smallest.values()})]
    labels = set().union(*(found.labels for found in findings))
    contents = np.concatenate([found.contents for found in findings])
    return ValidatedRows(rows, len(errors), columns, labels, samples, contents, dataset.config.reading_rules)


def _rows_of_role(dataset: Dataset, usable: np.ndarray, findings: list[_Findings]) -> list[np.ndarray]:
    """Per source, the usable rows that its `split` column does not keep for the other role."""
    values = sorted({value for found in findings for value in found.split_values})
    numbers = {value: number for number, value in enumerate(values)}
    # Each rank has numbered the values as it met them.
    splits = np.zeros(len(usable), np.int32)
    splits[usable] = np.concatenate(
        [np.array([numbers[v] for v in found.split_values], np.int32)[found.splits[found.usable]] for found in findings]
    )
    rows = []
    for index, (name, span) in enumerate(dataset.source_ranges()):
        source_rows = np.flatnonzero(usable[span.start : span.stop]) + span.start
        wanted = dataset.sources[index].split if dataset.sources else None
        if not len(source_rows):
            in_split = f" in the split '{wanted}'" if wanted else ""
            raise UserError(f"data.{dataset.role}: '{name}' has no usable rows{in_split}")
        counts = {
            values[number]: count for number, count in enumerate(np.bincount(splits[source_rows]).tolist()) if count
        }
        if dataset.config.reading_rules == 1:
            chosen = rules_1.choose_values(counts, dataset.role)
        else:
            chosen = choose_values(counts, dataset.role, wanted, name)
        rows.append(source_rows[np.isin(splits[source_rows], [numbers[value] for value in chosen])])
    return rows


def _report_columns(dataset: Dataset, origins: set[tuple[str, str]]) -> None:
    for role, name in dataset.config.columns.items():
        if name and (role, name.strip().lower()) not in origins:
            raise UserError(f"data.columns.{role}: the data has no column '{name}' that holds anything")
    log.info("Columns: %s.", ", ".join(f"{role} from '{name}'" for role, name in sorted(origins)))


def _inspect(dataset: Dataset, share: range, check: Callable[[Example], None]) -> _Findings:
    found = _Findings(np.zeros(len(share), bool), np.zeros(len(share), np.uint64), np.zeros(len(share), np.int32))
    text_tokens = np.zeros(len(share), np.int32)
    items: dict[MediaKind, np.ndarray] = defaultdict(lambda: np.zeros(len(share), np.int32))
    sizes: dict[MediaKind, np.ndarray] = defaultdict(lambda: np.zeros(len(share), np.int64))
    overheads: dict[tuple[object, ...], int] = {}
    for index, row in enumerate(share):
        try:
            if (example := dataset.example(row)) is None:
                continue
            with dataset.naming(row):
                text = checked_text(example, refuse_escapes=dataset.config.reading_rules > 1)
                check(example)
                if example.recorded and not example.media:
                    dataset.group(row)  # its ids must be this tokenizer's
                for side in example.sides or [example]:
                    text_tokens[index] = max(text_tokens[index], text_tokens_of(dataset, side, overheads))
                for media in example.all_media:
                    items[media.kind][index] += 1
                    sizes[media.kind][index] += stored_size(media, dataset.config.media)
        except InvalidRow as error:
            found.errors[row] = str(error)
            if _gives_up(dataset, found):
                break
            continue
        found.usable[index] = True
        found.columns.update(example.columns)
        found.labels.update(example.labels)
        found.origins.update(example.origins.items())
        found.contents[index] = _content_hash(example, text)
        split = example.columns.get("split")
        value = "" if is_blank(split) else str(split).strip()
        found.splits[index] = found.split_values.setdefault(value, len(found.split_values))
    _measure_media(dataset, share, found, text_tokens, items, sizes)
    return found


def _gives_up(dataset: Dataset, found: _Findings) -> bool:
    """The data will be refused anyway, and millions of messages would only cost time and memory."""
    return len(found.errors) >= _MOST_ERRORS and not dataset.config.drop_invalid


def _content_hash(example: Example, text: str) -> int:
    """Of the text and the media's paths. It is 0 where media is embedded, which would be slow to hash."""
    digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=8)
    for media in example.all_media:
        if not isinstance(media.source, Path):
            return 0
        digest.update(bytes(media.source))
    return int.from_bytes(digest.digest())


def _measure_media(
    dataset: Dataset,
    share: range,
    found: _Findings,
    text_tokens: np.ndarray,
    items: dict[MediaKind, np.ndarray],
    sizes: dict[MediaKind, np.ndarray],
) -> None:
    """Process the few rows that may be too long once expanded. The others are checked when they are loaded."""
    expansions: dict[int, int] = {}

    def expansion(index: int) -> int:
        if index not in expansions:
            try:
                prompt = dataset.group(share[index]).prompt
                expansions[index] = len(prompt.ids) - len(prompt.bare_ids)
            except InvalidRow as error:
                found.errors[share[index]], found.usable[index], expansions[index] = str(error), False, 0
        return expansions[index]

    def usable_rows(kind: MediaKind, direction: int) -> Iterator[int]:
        """Rows with this kind of media that survive processing, by rising or falling size."""
        with_media = np.flatnonzero((items[kind] > 0) & found.usable)
        for index in with_media[np.argsort(direction * sizes[kind][with_media], kind="stable")]:
            expansion(index)
            if found.usable[index]:
                yield index
            elif not dataset.config.drop_invalid:
                return

    estimate = text_tokens.astype(float)
    for kind, counts in items.items():
        costs = [expansion(index) / counts[index] for index in islice(usable_rows(kind, -1), _MEASURED_ROWS)]
        estimate += _SIZE_MARGIN * max(costs, default=0) * counts
    for index in np.flatnonzero((estimate > (dataset.limit or np.inf)) & found.usable).tolist():
        if len(found.errors) > _SHOWN_ERRORS and not dataset.config.drop_invalid:
            break
        expansion(index)
    for kind in items:
        for index in islice(usable_rows(kind, 1), 1):
            found.smallest[kind] = int(sizes[kind][index]), share[index]
