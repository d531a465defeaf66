"""Matching a row's media to its markers and typed parts."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from lightrft_like.data.types import Media, MediaKind, Message, RowError

MARKER = re.compile(r"<(image|video|audio)(?:[ _]?(\d+))?>")
_KINDS: tuple[MediaKind, ...] = ("image", "video", "audio")
MEDIA_PARTS: dict[str, MediaKind] = {name: kind for kind in _KINDS for name in (kind, f"{kind}_url", f"input_{kind}")}
_SUFFIX_KINDS: dict[str, MediaKind] = {
    **dict.fromkeys((".mp4", ".avi", ".mov", ".mkv", ".webm"), "video"),
    **dict.fromkeys((".wav", ".flac", ".mp3", ".ogg", ".m4a"), "audio"),
}
Part = dict[str, Any]


def kind_of(name: Any) -> MediaKind:
    return _SUFFIX_KINDS.get(Path(str(name)).suffix.lower(), "image")


def place_media(
    messages: list[Message],
    listed: dict[MediaKind, Any],
    kinds: Collection[MediaKind],
    base: Path,
    rate: float | None,
    collage: bool,
) -> tuple[list[Message], list[Media]]:
    """Messages whose media parts name only their kind, and the media in the order of those parts.

    `listed` has the row's media columns. With `collage`, one picture stands for all of the text's image markers.
    """
    if not kinds and not listed and all(isinstance(m["content"], str) for m in messages):
        return messages, []
    turns = [{**message, "content": list(_parts(message, kinds))} for message in messages]
    for kind in _KINDS:
        _fill(turns, kind, _items(kind, listed.get(kind)), collage and kind == "image")
    media = []
    for part in (part for turn in turns for part in turn["content"] if part["type"] != "text"):
        kind = part["type"]
        if kind not in kinds:
            raise RowError(f"the model takes no {kind}; to leave it out, set data.columns to {{{kind}s: null}}")
        media.append(media_of(kind, part.pop("source"), base, rate if kind == "audio" else None))
        part.pop("number", None)
        part[kind] = ""  # some templates look for this key instead of the type
    if not kinds:
        turns = [{**turn, "content": "".join(part["text"] for part in turn["content"])} for turn in turns]
    return turns, media


def _items(kind: MediaKind, value: Any) -> list[Any]:
    if value is None:
        return []
    is_waveform = kind == "audio" and isinstance(value, list | tuple) and value and isinstance(value[-1], int | float)
    return [v for v in value if v is not None] if isinstance(value, list | tuple) and not is_waveform else [value]


def _parts(message: Message, kinds: Collection[MediaKind]) -> Iterator[Part]:
    content = message["content"]
    for part in [content] if isinstance(content, str) else content:
        part = {"type": "text", "text": part} if isinstance(part, str) else part
        label = part["type"]
        if label == "text":
            yield from _split(part["text"], kinds if message["role"] != "assistant" else ())
        else:
            kind = MEDIA_PARTS[label]
            keys = (kind, f"{kind}_url", f"input_{kind}", "url", "path", "bytes")
            source = next((part[key] for key in keys if part.get(key) is not None and _present(part[key])), None)
            if source is not None and part.get("fps"):
                source = {kind: source, "fps": part["fps"]}
            yield {"type": kind, "source": source}


def _present(value: Any) -> bool:
    return not isinstance(value, str) or bool(value)


def _split(text: str, kinds: Collection[MediaKind]) -> Iterator[Part]:
    start = 0
    for marker in MARKER.finditer(text):
        if marker[1] in kinds:
            if marker.start() > start:
                yield {"type": "text", "text": text[start : marker.start()]}
            yield {"type": marker[1], "source": None, "number": marker[2] and int(marker[2])}
            start = marker.end()
    if start < len(text) or not text:
        yield {"type": "text", "text": text[start:]}


def _fill(turns: list[Message], kind: MediaKind, items: list[Any], collage: bool) -> None:
    """Gives each marker of this kind its item from the row's column."""
    slots = [part for turn in turns for part in turn["content"] if part["type"] == kind]
    empty = [slot for slot in slots if slot["source"] is None]
    if not slots and items:  # unmarked media opens the first user turn
        first = next((turn for turn in turns if turn["role"] == "user"), None)
        if first is None:
            raise RowError(f"there is no user turn for the {kind} to go in")
        opening = next((i for i, part in enumerate(first["content"]) if part["type"] == "text"), len(first["content"]))
        first["content"][opening:opening] = [{"type": kind, "source": item} for item in items]
    elif collage and empty and items:
        empty[0]["source"] = items[0]
        for slot in empty[1:]:
            slot.update(type="text", text="")
    elif empty or len(items) not in (0, len(slots)):  # a column may repeat what the parts already name
        numbers = [index if slot.get("number") is None else slot["number"] for index, slot in enumerate(empty, 1)]
        if set(numbers) != set(range(1, len(items) + 1)):
            raise RowError(f"{len(empty)} <{kind}> marker(s) do not match the row's {len(items)} {kind} item(s)")
        for slot, number in zip(empty, numbers, strict=True):
            slot["source"] = items[number - 1]


def media_of(kind: MediaKind, source: Any, base: Path, rate: float | None) -> Media:
    if isinstance(source, dict):
        rate = source.get("sampling_rate") or source.get("fps") or rate
        if source.get("data"):
            return Media(kind, f"data:;base64,{source['data']}", rate)
        for key in ("bytes", "array", kind, "frames", "url", "path"):
            if source.get(key) is not None:
                return media_of(kind, source[key], base, rate)
        raise RowError(f"an {kind} entry has none of bytes, path, url or array")
    if kind == "audio" and isinstance(source, tuple) and len(source) == 2:
        return Media(kind, *source)
    if kind == "video" and isinstance(source, list):
        return Media(kind, [media_of("image", frame, base, None) for frame in source], rate)
    if isinstance(source, Path) or (isinstance(source, str) and not re.match(r"data:|https?://", source, re.I)):
        return Media(kind, base / Path(str(source).strip().removeprefix("file://")).expanduser(), rate)
    return Media(kind, source, rate)
