"""The JSON between `remote` and `serve-reward`: ours, and LightRFT's and OpenRLHF's.

Media travels as bytes. Nothing that a request holds is ever taken for a path or a URL.
"""

import base64
import io
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from pydantic import AliasChoices, Base64Bytes, BaseModel, ConfigDict, Field, PositiveFloat, model_validator

from lightrft_like.config import MediaConfig
from lightrft_like.data.media.decoding import decode_image, reading
from lightrft_like.data.types import Example, Group, Media, MediaKind, Rollout, RowError
from lightrft_like.rewards.base import group_of, reply_of

_SPECIAL_TOKEN = r"<[|｜][^<>]{1,40}[|｜]>|</?s>|<(?:bos|eos|pad|(?:start|end)_of_turn|image)>"  # noqa: RUF001


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class _Item(_Strict):
    """A file's bytes, an array in NumPy's format, or a video's frames."""

    kind: MediaKind
    file: Base64Bytes | None = None
    array: Base64Bytes | None = None
    frames: "list[_Item] | None" = None
    rate: PositiveFloat | None = None

    def media(self) -> Media:
        if sum(bool(form) for form in (self.file, self.array, self.frames)) != 1:
            raise RowError("a media item needs one of file, array and frames")
        if self.array:
            return Media(self.kind, _array(self.array), self.rate)
        if self.frames:
            return Media(self.kind, [frame.media() for frame in self.frames], self.rate)
        return Media(self.kind, self.file, self.rate)


def _array(data: bytes) -> np.ndarray:
    """`np.load` would first allocate whatever the header claims."""
    file = io.BytesIO(data)
    try:
        np.lib.format.read_magic(file)
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
        return np.frombuffer(file.read(), dtype).reshape(shape, order="F" if fortran else "C")
    except Exception as error:  # its header parser raises several classes
        raise RowError("an array is not in NumPy's format 1.0") from error


class _Part(_Strict):
    type: MediaKind | str = Field(pattern="^(text|image|video|audio)$")
    text: str = ""


class _Message(BaseModel):
    role: str
    content: str | list[_Part]

    def message(self) -> dict[str, Any]:
        parts = self.content if isinstance(self.content, str) else [_part(p.type, p.text) for p in self.content]
        return {"role": self.role, "content": parts}


def _part(kind: str, text: str = "") -> dict[str, str]:
    return {"type": kind, kind: text if kind == "text" else ""}


class _Group(_Strict):
    prompt: str | list[_Message] = Field(min_length=1)  # as rewards see it
    completions: list[str | None] = Field(min_length=1)
    messages: list[_Message] | None = None  # as the model saw it, if that is more: a system turn, places for media
    media: list[_Item] = []
    columns: dict[str, Any] = {}
    rendered_prompt: str | None = None
    completion_ids: list[list[int]] | None = None
    turns: list[list[_Message]] | None = None  # of episodes, whose completion is just the last turn

    def group(self) -> Group:
        prompt = self.prompt if isinstance(self.prompt, str) else [message.message() for message in self.prompt]
        messages = [message.message() for message in self.messages] if self.messages else prompt
        example = _example(prompt, messages, [item.media() for item in self.media], self.columns)
        group = group_of(example, self.completions, self.rendered_prompt)
        if any(lists and len(lists) != len(self.completions) for lists in (self.completion_ids, self.turns)):
            raise RowError("completion_ids and turns need a list for each completion")
        for rollout, turns in zip(group.rollouts, self.turns or (), strict=False):
            rollout.turns = [turn.message() for turn in turns]
        for rollout, ids in zip(group.rollouts, self.completion_ids or (), strict=False):
            rollout.ids = ids
        return group


def _example(prompt: Any, messages: Any, media: list[Media], columns: dict[str, Any]) -> Example:
    """Media for which the messages have no place goes before the last message's text."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    parts = [part for message in messages if not isinstance(message["content"], str) for part in message["content"]]
    places = [part["type"] for part in parts if part["type"] != "text"]
    # A prompt that is rendered already has its own placeholders.
    if media and not places and not (isinstance(prompt, str) and re.search(_SPECIAL_TOKEN, prompt)):
        *earlier, last = messages
        text = [_part("text", last["content"])] if isinstance(last["content"], str) else last["content"]
        messages = [*earlier, last | {"content": [_part(item.kind) for item in media] + text}]
    elif places and places != [item.kind for item in media]:
        raise RowError(f"the messages have places for {places}, but the media are {[item.kind for item in media]}")
    prefilled = messages[-1]["role"] == "assistant"
    return Example(messages, media, prompt, columns, plain=isinstance(prompt, str), prefilled=prefilled)


class Native(_Strict):
    groups: list[_Group] = Field(min_length=1)

    def read(self) -> list[Group]:
        return [group.group() for group in self.groups]


class Legacy(BaseModel):
    """A query is the rendered prompt and the response together, with their special tokens."""

    queries: list[str] = Field(min_length=1, validation_alias=AliasChoices("queries", "query"))
    prompts: list[str] = Field(min_length=1)  # without them, nothing says where a response begins
    references: list[Any] | None = Field(default=None, validation_alias=AliasChoices("references", "labels"))
    images: list[list[Base64Bytes] | None] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if any(values and len(values) != len(self.queries) for values in (self.prompts, self.references, self.images)):
            raise ValueError("every list needs one entry for each query")
        return self

    def read(self) -> list[Group]:
        """Neighbouring queries with the same prompt, reference and images form a group."""
        absent = [None] * len(self.queries)
        groups: list[Group] = []
        previous_row = None
        for query, sent_prompt, reference, images in zip(
            self.queries, self.prompts, self.references or absent, self.images or absent, strict=True
        ):
            prompt, completion = _split(query, sent_prompt)
            media = [Media("image", image) for image in images or ()]
            columns = {"answer": reference} if self.references else {}
            group = group_of(_example(prompt, prompt, media, columns), [completion])
            row = (sent_prompt, reference, images)
            if row == previous_row:
                groups[-1].rollouts += group.rollouts
            else:
                groups.append(group)
            previous_row = row
        return groups


def _split(query: str, prompt: str) -> tuple[str, str]:
    """The prompt, and the response without the special tokens that end it."""
    # Padding and expanded placeholders are runs of one special token, which the prompt has once or not at all.
    query, prompt = (re.sub(f"({_SPECIAL_TOKEN})\\1+", r"\1", text) for text in (query, prompt))
    if prompt not in query:
        raise RowError("a query does not contain its prompt")
    # Text and special tokens in turn
    pieces = re.split(f"({_SPECIAL_TOKEN})", query.partition(prompt)[2] if prompt else query)
    while len(pieces) > 1 and not pieces[-1].strip():
        del pieces[-2:]
    return prompt, "".join(pieces)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _image_as_base64(image: Any, **options: Any) -> str:
    file = io.BytesIO()
    image.save(file, **options)
    return _base64(file.getvalue())


def write_media(media: Media, limits: MediaConfig) -> dict[str, Any]:
    """Without loss, so that the server sees what a model in the trainer's process would."""
    item = {"kind": media.kind, "rate": media.rate}
    with reading(media, limits) as source:
        if hasattr(source, "read"):
            return item | {"file": _base64(source.read())}
        if media.kind == "image":
            return item | {"file": _image_as_base64(decode_image(media, limits), format="PNG", compress_level=1)}
        if media.kind == "video" and isinstance(source, list):
            return item | {"frames": [write_media(frame, limits) for frame in source]}
        file = io.BytesIO()
        np.lib.format.write_array(file, np.asarray(source), version=(1, 0), allow_pickle=False)
        return item | {"array": _base64(file.getvalue())}


def _fits_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _fits_json(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_fits_json, value))
    return value is None or isinstance(value, str | int) or (isinstance(value, float) and np.isfinite(value))


def _without_sources(messages: Any) -> Any:
    """The messages with only the type and the text of each part, so that no path or URL is sent."""
    if isinstance(messages, str):
        return messages

    def parts(content: Any) -> Any:
        if isinstance(content, str):
            return content
        typed = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
        # OpenAI's names for the types are input_audio and image_url.
        kinds = [re.sub("^input_|_url$", "", part["type"]) for part in typed]
        return [{"type": kind, "text": part.get("text") or ""} for kind, part in zip(kinds, typed, strict=True)]

    return [{"role": message["role"], "content": parts(message["content"])} for message in messages]


def write_native(groups: Sequence[Group], limits: MediaConfig) -> dict[str, Any]:
    return {
        "groups": [
            {
                "prompt": _without_sources(group.example.prompt),
                "messages": _without_sources(group.example.messages),
                "media": [write_media(media, limits) for media in group.example.media],
                "columns": {name: value for name, value in group.example.columns.items() if _fits_json(value)},
                "rendered_prompt": group.prompt.text,
                "completions": [rollout.text if reply_of(rollout) else None for rollout in group.rollouts],
                "turns": [_without_sources(rollout.turns) for rollout in group.rollouts],
                "completion_ids": [rollout.ids for rollout in group.rollouts],
            }
            for group in groups
            if group.example
        ]
    }


def write_legacy(groups: Sequence[Group], dialect: str, limits: MediaConfig, tokenizer: Any) -> dict[str, Any]:
    def response(rollout: Rollout) -> str:
        return tokenizer.decode(rollout.ids, clean_up_tokenization_spaces=False) if tokenizer else rollout.text

    def jpegs(example: Example) -> list[str]:
        return [_image_as_base64(decode_image(media, limits), format="JPEG", quality=95) for media in example.media]

    single = [replace(group, rollouts=[rollout]) for group in groups for rollout in group.rollouts]
    examples = [group.example for group in single if group.example]
    answers = [example.columns.get("answer") for example in examples]
    queries_field, references_field = ("queries", "references") if dialect == "lightrft" else ("query", "labels")
    body: dict[str, Any] = {
        queries_field: [group.prompt.text + response(group.rollouts[0]) for group in single],
        "prompts": [group.prompt.text for group in single],
        references_field: [answer if _fits_json(answer) else str(answer) for answer in answers],
    }
    if any(example.media for example in examples):
        body["images"] = [jpegs(example) or None for example in examples]
    return body
