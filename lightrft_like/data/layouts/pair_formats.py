"""Rows of preference data -> Pair. A format is known by its columns, whose names are matched in lower case."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

from lightrft_like.answers import read_verdict
from lightrft_like.data.encoding.recorded import best_and_worst, is_recorded, recorded_example
from lightrft_like.data.files.tables import Table
from lightrft_like.data.layouts.cells import ArrowRow, is_blank, number_in, parsed, unpadded_cell
from lightrft_like.data.layouts.function_calling import link_calls
from lightrft_like.data.layouts.messages import holds_messages, message_of
from lightrft_like.data.layouts.pair_sides import split_sides, turns_of
from lightrft_like.data.layouts.rows import Layouts
from lightrft_like.data.media.markers import kind_of, media_of
from lightrft_like.data.types import Media, MediaKind, Pair, Row, RowError
from lightrft_like.errors import UserError

_LABELS = {
    **dict.fromkeys(("a", "1", "1.0", "first", "model_a", "response1", "response_a"), 1.0),
    **dict.fromkeys(("b", "2", "2.0", "second", "model_b", "response2", "response_b"), 0.0),
    **dict.fromkeys(("c", "tie", "same", "equal", "both", "tie (bothbad)"), 0.5),
}
_FIRST_WINS = {"preference": 1.0}


@dataclass(frozen=True)
class PairRow:
    """One row, as a format's function gets it."""

    row: Row
    base: Path
    layouts: Layouts
    key: Any = None  # which of the row's several pairs

    def __getitem__(self, name: str) -> Any:
        if is_blank(value := self.row.get(name)):
            raise RowError(f"the column '{name}' is empty")
        return value

    def reply_cell(self, name: str) -> Any:
        return value if isinstance(value := self[name], str) else unpadded_cell(self.row, name)

    def label(self, name: str) -> float | None:
        if is_blank(value := self.row.get(name)):
            return None
        if (label := _LABELS.get(str(value).strip().lower())) is None:
            raise RowError(f"unknown label {value!r:.40} in '{name}'; expected A, B or tie")
        return label

    def pair(self, candidates: Sequence[Any], labels: dict[str, Any], prompt: Row | None = None, **rest: Any) -> Pair:
        """The prompt comes from the usual columns, unless it is given as a row of its own."""
        example = self.layouts.example(self.row if prompt is None else prompt, self.base)
        return Pair(example, (candidates[0], candidates[1]), _known(labels), **rest)

    def media(self, sources: Sequence[Any], kind: MediaKind | None = None, folder: Path | None = None) -> list[Media]:
        """Without a `kind`, the file's name tells."""
        kind = kind or kind_of(sources[0])
        return [media_of(kind, source, folder or self.base, None) for source in sources]


def _compare(first: Any, second: Any) -> float | None:
    """A label from two ratings: 1 if the first is higher, 0 if it is lower, and 0.5 for a tie."""
    if is_blank(first) or is_blank(second):
        return None
    try:
        lead = float(first) - float(second)
    except (TypeError, ValueError):
        raise RowError(f"the ratings {first!r:.30} and {second!r:.30} are not numbers") from None
    return 0.5 if lead == 0 else float(lead > 0)


def _replies(source: PairRow, names: Sequence[str], labels: dict[str, Any]) -> Pair:
    return _reply_pair(source, names, [source.reply_cell(name) for name in names], labels)


def _reply_pair(source: PairRow, names: Sequence[str], values: Sequence[Any], labels: dict[str, Any]) -> Pair:
    opening, replies = split_sides(source.row, source.layouts, names, values)
    example = source.layouts.example(source.row, source.base, None if opening is None else (names[0], opening))
    first, second = (link_calls(example.messages + reply)[len(example.messages) :] for reply in replies)
    return Pair(example, (first, second), _known(labels), **_remarks(source))


def _swift(source: PairRow) -> Pair:
    """In ms-swift the chosen side is an ordinary supervised row, and one more column has the rejected side."""
    for name in ("rejected_images", "rejected_videos", "rejected_audios", "rejected_tools"):
        if parsed(source.row.get(name)) not in (None, "", []):
            raise RowError(f"it has '{name}', but both sides of a pair share one prompt")
    name = "rejected_response" if is_blank(source.row.get("rejected_messages")) else "rejected_messages"
    cells = source.layouts.columns.find(source.row, supervised=True)
    role = "completion" if "completion" in cells.names else "prompt"
    if role == "prompt" and not holds_messages(cells.values.get("prompt")):
        raise RowError(f"it has '{name}', and no chosen reply in 'messages' or 'response'")
    chosen, rejected = turns_of(cells.values[role]), turns_of(source.reply_cell(name))
    if rejected and rejected[0]["role"] == "assistant":  # it replaces all that follows the last user turn
        start = max((index + 1 for index, turn in enumerate(chosen) if turn["role"] == "user"), default=0)
        rejected = chosen[:start] + rejected
    return _reply_pair(source, (cells.names[role], name), (chosen, rejected), _aspects(source))


def _known(labels: dict[str, Any]) -> dict[str, float]:
    return {name: label for name, label in labels.items() if label is not None}


def _remarks(source: PairRow) -> dict[str, Any]:
    texts = {name: str(source[name]) for name in ("critique", "criteria") if not is_blank(source.row.get(name))}
    return texts | {"margin": number_in(source.row, "margin") or 0.0}


def _named_labels(source: PairRow) -> dict[str, float | None]:
    aspects = {name.removesuffix("_label"): source.label(name) for name in source.row if name.endswith("_label")}
    overall = next((name for name in ("preference", "label", "winner") if name in source.row), "preference_label")
    return aspects | {"preference": source.label(overall)}


def _aspects(source: PairRow) -> dict[str, float | None]:
    """Beside `chosen`, a column that ends in _label may be about anything, so only A, B and tie count as one."""
    named = {name.removesuffix("_label"): value for name, value in source.row.items() if name.endswith("_label")}
    return {name: _LABELS.get(str(value).strip().lower()) for name, value in named.items()} | _FIRST_WINS


def _chosen(source: PairRow) -> Pair:
    if isinstance(chosen := source["chosen"], dict) and chosen.keys() & {"bytes", "array"}:
        kind = kind_of(chosen["path"]) if Path(chosen.get("path") or "").suffix else "audio"  # as in Audio-Alpaca
        return source.pair(source.media([chosen, source["rejected"]], kind), _FIRST_WINS)
    return _replies(source, ("chosen", "rejected"), _aspects(source))


def _chosen_in(*names: str) -> Callable[[PairRow], Pair]:
    return lambda source: _replies(source, names, _aspects(source))


def _chosen_media(kind: MediaKind) -> Callable[[PairRow], Pair]:
    return lambda source: source.pair(
        source.media([source[f"chosen_{kind}"], source[f"rejected_{kind}"]], kind),
        _aspects(source),
        **_remarks(source),
    )


def _hpd(source: PairRow) -> Pair:
    """HPDv3: two image paths, of which the first is preferred."""
    return source.pair(source.media([source["path1"], source["path2"]], "image"), _FIRST_WINS)


def _image_reward(source: PairRow) -> Pair:
    """Its image paths start at the data set's root, some folders above each file."""
    other: Row = source.key
    paths = [source["image_path"], other["image_path"]]
    root = next((up for up in source.base.resolve().parents if (up / paths[0]).is_file()), source.base)
    labels = {"preference": _compare(other["rank"], source["rank"])}
    return source.pair(source.media(paths, "image", root), labels, {"prompt": source["prompt"]})


def _image_gen_cot(source: PairRow) -> Pair:
    """ImageGen-CoT-Reward: a judge's dialogue, whose last turn has its reasons and its verdict."""
    turns, images = [message_of(turn)["content"] for turn in parsed(source["conversations"])], parsed(source["images"])
    if len(images) != 2 or (label := read_verdict(turns[-1])) is None:
        raise RowError("expected two images, and a last turn whose answer tags say which is better")
    prompt, critique = {"prompt": turns[0].replace("<image>", "").strip()}, turns[-1].rpartition("<answer>")[0].strip()
    return source.pair(source.media(images, "image"), {"preference": label}, prompt, critique=critique)


def _omni(source: PairRow) -> Pair:
    """OmniReward-Bench: two generated items, and the criteria by which they were compared."""
    suffix = "_path" if "response1_path" in source.row else ""
    media = source.media([source[f"response{side}{suffix}"] for side in "12"], folder=source.base / "../media_data")
    return source.pair(media, {"preference": source.label("criteria_preference")}, **_remarks(source))


def _rapidata(source: PairRow) -> Pair:
    """Rapidata's video sets have two vote shares for each aspect. The overall label compares their sums."""
    aspects = ("preference", "coherence", "alignment")
    row = source.row
    results: dict[str, Any] = {a: [row.get(f"weighted_results{side}_{a}") for side in "12"] for a in aspects}
    labels = {aspect: _compare(*both) for aspect, both in results.items()}
    known = [both for aspect, both in results.items() if labels[aspect] is not None]
    labels["preference"] = _compare(*(sum(float(both[side]) for both in known) for side in (0, 1))) if known else None
    names = [source["file_name1"], source["file_name2"]]
    if "prompt_asset" in row:  # image to video, whose files are spread over folders
        names = [_rapidata_file(name) for name in names]
    folders = [source.base / "../videos", source.base / "../Videos"]
    folder = next(filter(Path.is_dir, folders), folders[0])
    prompt = {"prompt": source["prompt"], "image": row.get("prompt_asset")}
    return source.pair(source.media(names, "video", folder), labels, prompt)


def _rapidata_file(name: str) -> str:
    if name.startswith("https"):
        return "/".join(name.split("/")[-2:])
    return f"hailuo-02/{name}" if "hailuo" in name else f"hailuo-02/marey/{name}"


def _video_gen(source: PairRow) -> Pair:
    """VideoGen-RewardBench: a label for each of three aspects. Without an overall one, their majority decides."""
    labels = {aspect: source.label(name) for aspect, name in (("visual", "vq"), ("motion", "mq"), ("alignment", "ta"))}
    votes = [label for label in labels.values() if label is not None]
    overall = source.label("overall") if "overall" in source.row or not votes else _compare(fmean(votes), 0.5)
    return source.pair(source.media([source["path_a"], source["path_b"]]), labels | {"preference": overall})


def _video_dpo(source: PairRow) -> Pair:
    """VideoDPO numbers its videos so that even ones are winners and odd ones losers."""
    if not all(str(source[name]).isdecimal() for name in ("video1", "video2")):
        raise RowError("'video1' and 'video2' must be whole numbers")
    places = [divmod(int(source[name]), 2) for name in ("video1", "video2")]
    paths = [f"{'losevideos' if lost else 'winvideos'}/{number:06d}.mp4" for number, lost in places]
    return source.pair(source.media(paths), _FIRST_WINS, {"prompt": source["frame_caption"]})


def _rated(ratings: dict[str, Any], models: Sequence[str]) -> dict[str, float | None]:
    return {"preference": _compare(*(fmean(parsed(ratings[model])) for model in models))}


def _model_pairs(ratings: dict[str, Any]) -> Iterator[tuple[str, str]]:
    return itertools.combinations([name for name, votes in ratings.items() if votes is not None and len(votes)], 2)


def _genai(source: PairRow) -> Pair:
    """GenAI-Bench: several ratings for the picture of each model. `source.key` names the two models."""
    images = source.media([source[model.lower()] for model in source.key], "image")
    return source.pair(images, _rated(parsed(source["humanratings"]), source.key), {"prompt": source["prompt"]})


def _genai_video(source: PairRow) -> Pair:
    name, models = source.key
    videos, entry = source.media([f"{model}/{name}.mp4" for model in models]), source[name.lower()]
    return source.pair(videos, _rated(entry["models"], models), {"prompt": entry.get("prompt")})


def _recorded(source: PairRow) -> Pair:
    """A run's trajectories: the best sample of a group against its worst."""
    best, worst = source.row, source.key
    chosen, rejected = ([{"role": "assistant", "content": row["completion"]}] for row in (best, worst))
    return Pair(recorded_example(best | {"rival": worst}), (chosen, rejected), _FIRST_WINS)


def _ranked_pairs(rows: list[Row]) -> Iterator[tuple[int, Any]]:
    """ImageRewardDB has a row per image."""
    by_prompt = defaultdict(list)
    for index, row in enumerate(rows):
        if not is_blank(row.get("rank")):
            by_prompt[row.get("prompt_id")].append(index)
    for members in by_prompt.values():
        for first, second in itertools.combinations(members, 2):
            if rows[first]["rank"] != rows[second]["rank"]:
                yield first, {name: rows[second].get(name) for name in ("image_path", "rank")}


# Columns that tell a format, and its function. The first match counts.
_FORMATS: list[tuple[set[str], Callable[[PairRow], Pair]]] = [
    ({"chosen", "rejected"}, _chosen),
    *(({f"chosen_{kind}", f"rejected_{kind}"}, _chosen_media(kind)) for kind in get_args(MediaKind)),
    ({"chosen_messages", "rejected_messages"}, _chosen_in("chosen_messages", "rejected_messages")),
    ({"chosen_response", "rejected_response"}, _chosen_in("chosen_response", "rejected_response")),
    ({"rejected_messages"}, _swift),
    ({"rejected_response"}, _swift),
    ({"path1", "path2"}, _hpd),
    ({"prompt_id", "image_path", "rank"}, _image_reward),
    ({"criteria_preference"}, _omni),
    ({"file_name1", "file_name2"}, _rapidata),
    ({"path_a", "path_b"}, _video_gen),
    ({"video1", "video2", "frame_caption"}, _video_dpo),
    ({"humanratings"}, _genai),
    ({"images", "conversations"}, _image_gen_cot),
    ({"response1", "response2"}, lambda source: _replies(source, ("response1", "response2"), _named_labels(source))),
    (
        {"response_a", "response_b"},
        lambda source: _replies(source, ("response_a", "response_b"), _named_labels(source)),
    ),
]


def _lowered(row: Mapping[str, Any]) -> Row:
    """Also with underscores for spaces, as in 'Response A'."""
    lowered = {str(name).strip().lower(): value for name, value in row.items()}
    lowered = {name.replace(" ", "_"): value for name, value in lowered.items()} | lowered
    return ArrowRow(lowered, _lowered(row.features)) if isinstance(row, ArrowRow) else lowered


class PairTable(Table):
    """A table's pairs, of which a row may have several. For a judge, each comes in both orders."""

    def __init__(self, table: Table, both_orders: bool) -> None:
        super().__init__(table.name, table.rows, table.base)
        self.table, self.orders = table, 1 + both_orders
        self.read, self.index = self._recognise()

    def _readable(self) -> Iterator[Row]:
        for index in range(len(self.table)):
            try:
                yield self.table.row(index)
            except RowError:
                yield {}  # it is reported when it is read as a pair

    def _recognise(self) -> tuple[Callable[[PairRow], Pair], list[tuple[int, Any]] | None]:
        """The format's function; and, unless each row is one pair, each pair's row and key."""
        first = next(filter(None, self._readable()), {})
        if first and all(isinstance(entry, dict) and "models" in entry for entry in first.values()):
            return _genai_video, [(0, (name, both)) for name in first for both in _model_pairs(first[name]["models"])]
        if is_recorded(first):
            return _recorded, list(best_and_worst(self._readable()))
        read = next((read for names, read in _FORMATS if names <= _lowered(first).keys()), None)
        if read is None and first:
            raise UserError(f"{self.name}: no preference pairs in the columns {list(first)}; expected chosen, rejected")
        if read is _image_reward:
            return read, list(_ranked_pairs([_lowered(row) for row in self._readable()]))
        if read is _genai:
            ratings = (parsed(_lowered(row).get("humanratings")) or {} for row in self._readable())
            return read, [(index, both) for index, by_model in enumerate(ratings) for both in _model_pairs(by_model)]
        return read or _chosen, None

    def __len__(self) -> int:
        return self.orders * len(self.table if self.index is None else self.index)

    def _place(self, index: int) -> tuple[int, Any]:
        return (index // self.orders, None) if self.index is None else self.index[index // self.orders]

    def where(self, index: int) -> str:
        return self.table.where(self._place(index)[0])

    def row(self, index: int) -> Row:
        return self.table.row(self._place(index)[0])

    def pair(self, index: int, row: Row, layouts: Layouts) -> tuple[Pair | None, bool]:
        """None for one without any label. The flag says whether its sides are to be swapped."""
        pair = self.read(PairRow(_lowered(row), self.base, layouts, self._place(index)[1]))
        return pair if pair.labels else None, bool(index % self.orders)
