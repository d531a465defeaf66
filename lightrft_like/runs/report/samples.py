"""The groups that a report can show, read from the start of a few trajectory files and kept between writes."""

import base64
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from lightrft_like.runs import files
from lightrft_like.runs.files import Record
from lightrft_like.runs.text_metrics import reflections, repetition

GROUPS_PER_STEP, MOST_STEPS = 8, 40
_MOST_SAMPLES, _GROUP_TOKENS, _SAMPLE_TOKENS = 64, 32_000, 4000
_TEXT_CHARACTERS, _MEDIA_BYTES = 8000, 2_000_000
_TYPES = {"webp": "image/webp", "mp3": "audio/mpeg", "webm": "video/webm"}
_STORED = re.compile(rf"[0-9a-f]+\.({'|'.join(_TYPES)})")


def embedded(value: Any) -> str:
    """JSON in ASCII that cannot end its script element."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


@dataclass(frozen=True)
class Shown:
    """A group as the page gets it."""

    step: int
    json: str
    media: dict[str, str]  # data URLs, by file name
    end: int  # of its lines in the file


class Samples:
    def __init__(self, folder: Path, last_step: int) -> None:
        self.folder = folder
        self.steps = [step for step in files.trajectory_steps(folder) if step <= last_step]
        self._read: dict[int, list[Shown | None]] = {}

    def note(self, step: int) -> None:
        if files.trajectory_file(self.folder, step).exists() and step not in self.steps[-1:]:
            self.steps.append(step)

    def groups(self) -> Iterator[Shown]:
        """The most telling first: a group of each chosen step, then a second one, and so on."""
        # The stride doubles as the run grows, so most of the chosen steps stay chosen and are not read again.
        stride = 1 << (max(0, len(self.steps) - 2) // (MOST_STEPS - 1)).bit_length()
        coarse_first = sorted(range(0, len(self.steps) - 1, stride), key=lambda i: -(i & -i) if i else -len(self.steps))
        self._read = {s: self._read.get(s, []) for s in self.steps[-1:] + [self.steps[i] for i in coarse_first]}
        for index, (step, read) in itertools.product(range(GROUPS_PER_STEP), self._read.items()):
            if index == len(read):
                before = read[-1] if read else None
                read.append(self._group(step, before.end if before else 0) if before or not read else None)
            if shown := read[index]:
                yield shown

    def _group(self, step: int, offset: int) -> Shown | None:
        lines: list[Record] = []
        try:
            with files.trajectory_file(self.folder, step).open("rb") as file:
                file.seek(offset)
                for line in file:
                    if (sample := _parsed(line))["group"] != (lines[0] if lines else sample)["group"]:
                        break
                    lines.append(sample)
                    offset += len(line)
            return self._shown(step, lines, offset) if lines else None
        except (OSError, ValueError, LookupError, TypeError):  # damaged, or rolled back by a resume just now
            return None

    def _shown(self, step: int, lines: list[Record], end: int) -> Shown:
        first, kept, media = lines[0], lines[:_MOST_SAMPLES], dict[str, str]()
        limit = min(_SAMPLE_TOKENS, _GROUP_TOKENS // len(kept))
        group = {
            "step": step,
            "row": first["row"],
            "prompt": _clipped(first["prompt"], _TEXT_CHARACTERS),
            "reference": first.get("reference"),
            "sources": [_clipped(Path(name).name, 200) for name in first["media"][:_MOST_SAMPLES]],
            "previews": first.get("previews", []),
            "size": len(lines),
            "samples": [_sample(line, limit) for line in kept],
        }
        for name in itertools.chain(group["previews"], *(sample["previews"] for sample in group["samples"])):
            if (stored := _STORED.fullmatch(name or "")) and name not in media:
                path, used = self.folder / files.PREVIEWS / name, sum(map(len, media.values()))
                if path.is_file() and used + path.stat().st_size * 4 / 3 <= _MEDIA_BYTES:
                    media[name] = f"data:{_TYPES[stored[1]]};base64,{base64.b64encode(path.read_bytes()).decode()}"
        return Shown(step, embedded(group), media, end)


def _parsed(line: bytes) -> Record:
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:  # it refuses NaN and half a surrogate pair, which a reward's extras may hold
        return json.loads(line)


def _clipped(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit:,} characters left out]\n{text[-limit // 2 :]}"


def _sample(line: Record, limit: int) -> Record:
    mask, turns = line.get("mask") or [1] * len(line["completion_ids"]), line.get("turns", [])
    own = list(itertools.compress(line["completion_ids"], mask))
    spans = [len(list(run)) for trained, run in itertools.groupby(mask) if trained]
    spoken = sum(turn["role"] == "assistant" for turn in turns) or 1
    lengths, start, shown = iter(spans), 0, []
    limit = max(4, limit // max(1, len(turns)))
    for turn in turns or [{"role": "assistant", "content": line["completion"]}]:
        shown.append(part := {"role": turn["role"]})
        # After an empty observation two turns touch, and the mask cannot tell their tokens apart.
        if turn["role"] == "assistant" and line.get("tokens") and len(spans) == spoken:
            end = start + next(lengths)
            part |= _tokens(line, start, end, limit)
            start = end
        else:
            part |= {"text": _clipped(turn["content"], 4 * limit), "pictures": turn["content"].count("[image]")}
    return {
        **{name: line[name] for name in ("reward", "rewards", "finish_reason")},
        "extras": {name: _clipped(str(value), limit) for name, value in line.get("extras", {}).items()},
        "length": len(own),
        "repetition": round(repetition(own), 3),
        "reflections": reflections(line["completion"], turns),
        "turns": shown,
        "previews": line.get("observed", []),
    }


def _tokens(line: Record, start: int, end: int, limit: int) -> Record:
    """Of a long turn, the beginning and the end. Numbers that are the same for all tokens are given once."""
    left_out, before_gap = max(0, end - start - limit), limit // 2

    def kept(values: list[Any]) -> list[Any]:
        turn = values[start:end]
        del turn[before_gap : before_gap + left_out]
        return turn

    part: Record = {"tokens": kept(line["tokens"]), "gap": [before_gap, left_out]}
    for name in ("entropy", "advantages"):
        values = line.get(name) and kept(line[name])
        part[name] = values[:1] if values and len(set(values)) == 1 else values
    return part
