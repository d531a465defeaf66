"""The groups that a report can show, read from the start of a few trajectory files and kept between writes."""

import base64
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from lightrft_like.runs import files
from lightrft_like.runs.files import Record
from lightrft_like.runs.text_metrics import reflections, repetition

GROUPS_PER_STEP = 8
MOST_STEPS = 40
# Limits on what the page holds of one group.
_MOST_SAMPLES = 64
_GROUP_TOKENS = 32_000
_SAMPLE_TOKENS = 4000
_PROMPT_CHARACTERS = 8000
_MEDIA_BYTES = 2_000_000
_CHARACTERS_PER_TOKEN = 4
_MEDIA_TYPES = {"webp": "image/webp", "mp3": "audio/mpeg", "webm": "video/webm"}
_PREVIEW_NAME = re.compile(rf"[0-9a-f]+\.({'|'.join(_MEDIA_TYPES)})")


def script_json(value: Any) -> str:
    """JSON in ASCII that cannot end its script element."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


@dataclass(frozen=True)
class ShownGroup:
    """A group as the page gets it."""

    step: int
    json: str
    media: dict[str, str]  # data URLs, by file name
    end: int  # the offset in the trajectory file at which the next group starts


class Samples:
    def __init__(self, folder: Path, last_step: int) -> None:
        self.folder = folder
        self.steps = [step for step in files.trajectory_steps(folder) if step <= last_step]
        self._cache: dict[int, list[ShownGroup | None]] = {}  # each step's first groups; None once its file has ended

    def add_step(self, step: int) -> None:
        is_new = not self.steps or step != self.steps[-1]
        if is_new and files.trajectory_file(self.folder, step).exists():
            self.steps.append(step)

    def groups(self) -> Iterator[ShownGroup]:
        """In the order in which they should get room on the page: a group of each chosen step, then a second one..."""
        self._cache = {step: self._cache.get(step, []) for step in self._chosen_steps()}
        for index in range(GROUPS_PER_STEP):
            for step, cached in self._cache.items():
                if index == len(cached):
                    cached.append(self._next_group(step, cached))
                if group := cached[index]:
                    yield group

    def _chosen_steps(self) -> list[int]:
        """The latest step, then evenly spaced ones from coarse to fine, so that any first few span the whole run."""
        earlier = len(self.steps) - 1
        # The stride doubles as the run grows, so most of the chosen steps stay chosen and are not read again.
        stride = 2 ** (max(0, earlier - 1) // (MOST_STEPS - 1)).bit_length()

        def coarseness(index: int) -> int:
            """The largest power of two that divides the index. The first step comes before all others."""
            return index & -index if index else len(self.steps)

        indices = sorted(range(0, earlier, stride), key=coarseness, reverse=True)
        return self.steps[-1:] + [self.steps[index] for index in indices]

    def _next_group(self, step: int, cached: list[ShownGroup | None]) -> ShownGroup | None:
        if not cached:
            return self._group(step, 0)
        previous = cached[-1]
        return self._group(step, previous.end) if previous else None

    def _group(self, step: int, offset: int) -> ShownGroup | None:
        """Read the group whose lines start at `offset` in the step's file."""
        lines: list[Record] = []
        try:
            with files.trajectory_file(self.folder, step).open("rb") as file:
                file.seek(offset)
                for line in file:
                    sample = _parsed(line)
                    if lines and sample["group"] != lines[0]["group"]:
                        break
                    lines.append(sample)
                    offset += len(line)
            return self._for_page(step, lines, offset) if lines else None
        except (OSError, ValueError, LookupError, TypeError):  # damaged, or rolled back by a resume just now
            return None

    def _for_page(self, step: int, lines: list[Record], end: int) -> ShownGroup:
        first = lines[0]
        kept = lines[:_MOST_SAMPLES]
        token_limit = min(_SAMPLE_TOKENS, _GROUP_TOKENS // len(kept))
        group = {
            "step": step,
            "row": first["row"],
            "prompt": _clipped(first["prompt"], _PROMPT_CHARACTERS),
            "reference": first.get("reference"),
            "sources": [_clipped(Path(name).name, 200) for name in first["media"][:_MOST_SAMPLES]],
            "previews": first.get("previews", []),
            "size": len(lines),
            "samples": [_sample(line, token_limit) for line in kept],
        }
        previews = itertools.chain(group["previews"], *(sample["previews"] for sample in group["samples"]))
        return ShownGroup(step, script_json(group), self._data_urls(previews), end)

    def _data_urls(self, previews: Iterable[str | None]) -> dict[str, str]:
        """Of those previews that exist and fit. A name comes from a file, so it must not lead out of the folder."""
        urls: dict[str, str] = {}
        for name in dict.fromkeys(filter(None, previews)):
            match = _PREVIEW_NAME.fullmatch(name)
            path = self.folder / files.PREVIEWS / name
            if not match or not path.is_file():
                continue
            base64_bytes = path.stat().st_size * 4 / 3
            if sum(map(len, urls.values())) + base64_bytes <= _MEDIA_BYTES:
                urls[name] = f"data:{_MEDIA_TYPES[match[1]]};base64,{base64.b64encode(path.read_bytes()).decode()}"
        return urls


def _parsed(line: bytes) -> Record:
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:  # it refuses NaN and half a surrogate pair, which a reward's extras may hold
        return json.loads(line)


def _clipped(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit:,} characters left out]\n{text[-limit // 2 :]}"


def _sample(line: Record, token_limit: int) -> Record:
    """A line of trajectories/, as the page gets it."""
    mask = line.get("mask") or [1] * len(line["completion_ids"])
    turns = line.get("turns", [])
    trained_ids = list(itertools.compress(line["completion_ids"], mask))
    turn_limit = max(4, token_limit // max(1, len(turns)))
    return {
        **{name: line[name] for name in ("reward", "rewards", "finish_reason")},
        "extras": {name: _clipped(str(value), turn_limit) for name, value in line.get("extras", {}).items()},
        "length": len(trained_ids),
        "repetition": round(repetition(trained_ids), 3),
        "reflections": reflections(line["completion"], turns),
        "turns": list(_turns(line, mask, turn_limit)),
        "previews": line.get("observed", []),
    }


def _turns(line: Record, mask: list[int], token_limit: int) -> Iterator[Record]:
    """The model's turns as tokens, which can be shaded, and the others as text."""
    turns = line.get("turns") or [{"role": "assistant", "content": line["completion"]}]
    span_lengths = [len(list(span)) for is_trained, span in itertools.groupby(mask) if is_trained]
    assistant_turns = sum(turn["role"] == "assistant" for turn in turns)
    # After an empty observation two turns touch, and the mask cannot tell their tokens apart.
    has_tokens = line.get("tokens") and len(span_lengths) == assistant_turns
    start = 0
    for turn in turns:
        if turn["role"] == "assistant" and has_tokens:
            end = start + span_lengths.pop(0)
            yield {"role": turn["role"], **_tokens(line, start, end, token_limit)}
            start = end
        else:
            text = _clipped(turn["content"], _CHARACTERS_PER_TOKEN * token_limit)
            yield {"role": turn["role"], "text": text, "pictures": turn["content"].count("[image]")}


def _tokens(line: Record, start: int, end: int, limit: int) -> Record:
    """Of a long turn, the beginning and the end. Numbers that are the same for all tokens are given once."""
    gap_start = limit // 2
    gap_length = max(0, end - start - limit)

    def outside_gap(values: list[Any]) -> list[Any]:
        turn = values[start:end]
        del turn[gap_start : gap_start + gap_length]
        return turn

    part: Record = {"tokens": outside_gap(line["tokens"]), "gap": [gap_start, gap_length]}
    for name in ("entropy", "advantages"):
        values = outside_gap(line[name]) if line.get(name) else None
        part[name] = values[:1] if values and len(set(values)) == 1 else values
    return part
