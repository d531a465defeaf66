"""One pass over the rows before the model loads, so that bad input is refused before it can cost a run."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from lightrft_like.data.dataset import Dataset, InvalidRow
from lightrft_like.data.decoding import stored_size
from lightrft_like.data.fingerprints import row_digest
from lightrft_like.data.lengths import text_tokens_of
from lightrft_like.data.sources import SPLITS
from lightrft_like.data.types import Example, MediaKind, Prompt
from lightrft_like.distributed import World
from lightrft_like.errors import UserError

log = logging.getLogger(__name__)
_MEASURED = 4  # rows with the largest files, per kind of media, that are processed to learn what an item costs
_MARGIN = 4  # a file's size only hints at its tokens, so a row is processed now if this multiple would not fit
_SHOWN = 5


@dataclass
class Survey:
    rows: list[np.ndarray]  # per source, those that can be used
    dropped: int
    columns: set[str]
    labels: set[str]  # the aspects in which pairs are compared
    fingerprint: int  # to notice that the data changed under a resumed run
    samples: list[Prompt]  # a small prompt for each kind of media, for the start-up probe

    def eval_rows(self, most: int | None) -> list[int]:
        return np.concatenate(self.rows)[:most].tolist()


@dataclass
class _Findings:
    """Of one rank's share of the rows. Per-row facts are in arrays, to keep large sets small."""

    usable: np.ndarray  # [rows] bool
    splits: np.ndarray  # [rows]: 1 where a `split` column says train, 2 where it names held-out data, else 0
    errors: dict[int, str] = field(default_factory=dict)
    columns: set[str] = field(default_factory=set)
    labels: set[str] = field(default_factory=set)
    origins: set[tuple[str, str]] = field(default_factory=set)  # (role, column)
    fingerprint: int = 0
    smallest: dict[MediaKind, tuple[int, int]] = field(default_factory=dict)  # (bytes, row)


def survey(dataset: Dataset, world: World, check: Callable[[Example], None]) -> Survey:
    """`check` may raise RowError for what only the trainer knows, such as a reward's missing column."""
    share = range(len(dataset) * world.rank // world.size, len(dataset) * (world.rank + 1) // world.size)
    findings = world.gather(_inspect(dataset, share, check))
    errors = [message for found in findings for _, message in sorted(found.errors.items())]
    usable = np.concatenate([found.usable for found in findings])
    listing = "\n".join(errors[:_SHOWN] + [f"... and {len(errors) - _SHOWN} more rows"] * (len(errors) > _SHOWN))
    if errors and not (dataset.config.drop_invalid and usable.any()):
        raise UserError(listing)
    if errors:
        log.warning("Dropped %d of %d %s rows:\n%s", len(errors), len(dataset), dataset.role, listing)
    rows, splits = [], np.concatenate([found.splits for found in findings])
    for name, span in dataset.source_ranges():
        rows.append(np.flatnonzero(usable[span.start : span.stop]) + span.start)
        if {1, 2} <= set(np.unique(splits[rows[-1]]).tolist()):
            rows[-1] = rows[-1][splits[rows[-1]] == (2 if dataset.role == "eval" else 1)]
            log.info(
                "data.%s: taking the %d rows of '%s' that its split column says.", dataset.role, len(rows[-1]), name
            )
        if not len(rows[-1]):
            raise UserError(f"data.{dataset.role}: '{name}' has no usable rows")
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
    return Survey(rows, len(errors), columns, labels, sum(found.fingerprint for found in findings), samples)


def _report_columns(dataset: Dataset, origins: set[tuple[str, str]]) -> None:
    for role, name in dataset.config.columns.items():
        if name and (role, name.strip().lower()) not in origins:
            raise UserError(f"data.columns.{role}: the data has no column '{name}' that holds anything")
    log.info("Columns: %s.", ", ".join(f"{role} from '{name}'" for role, name in sorted(origins)))


def _inspect(dataset: Dataset, share: range, check: Callable[[Example], None]) -> _Findings:
    found = _Findings(np.zeros(len(share), bool), np.zeros(len(share), np.int8))
    text_tokens = np.zeros(len(share), np.int32)
    items: dict[MediaKind, np.ndarray] = defaultdict(lambda: np.zeros(len(share), np.int32))
    sizes: dict[MediaKind, np.ndarray] = defaultdict(lambda: np.zeros(len(share), np.int64))
    frames: dict[tuple[object, ...], int] = {}
    for index, row in enumerate(share):
        try:
            if (example := dataset.example(row)) is None:
                continue
            # Also a row that is then dropped, since dropping may change on a resume.
            found.fingerprint += row_digest(dataset, row, example)
            with dataset.naming(row):
                check(example)
                if example.recorded and not example.media:
                    dataset.group(row)  # its ids must be this tokenizer's
                for side in example.sides or [example]:
                    text_tokens[index] = max(text_tokens[index], text_tokens_of(dataset, side, frames))
                for media in example.all_media:
                    items[media.kind][index] += 1
                    sizes[media.kind][index] += stored_size(media, dataset.config.media)
        except InvalidRow as error:
            found.errors[row] = str(error)
            continue
        found.usable[index] = True
        found.columns.update(example.columns)
        found.labels.update(example.labels)
        found.origins.update(example.origins.items())
        split = str(example.columns.get("split")).strip().lower()
        found.splits[index] = 1 if split in SPLITS["train"] else 2 if split in SPLITS["eval"] else 0
    _measure_media(dataset, share, found, text_tokens, items, sizes)
    return found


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

    def sound_rows(kind: MediaKind, direction: int) -> Iterator[int]:
        """Rows with this kind of media that survive processing, by rising or falling size."""
        holders = np.flatnonzero((items[kind] > 0) & found.usable)
        for index in holders[np.argsort(direction * sizes[kind][holders], kind="stable")]:
            expansion(index)
            if found.usable[index]:
                yield index
            elif not dataset.config.drop_invalid:
                return

    estimate = text_tokens.astype(float)
    for kind, counts in items.items():
        costs = [expansion(index) / counts[index] for index in islice(sound_rows(kind, -1), _MEASURED)]
        estimate += _MARGIN * max(costs, default=0) * counts
    for index in np.flatnonzero((estimate > (dataset.limit or np.inf)) & found.usable).tolist():
        if len(found.errors) > _SHOWN and not dataset.config.drop_invalid:
            break
        expansion(index)
    for kind in items:
        for index in islice(sound_rows(kind, 1), 1):
            found.smallest[kind] = int(sizes[kind][index]), share[index]
