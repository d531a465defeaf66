"""Row -> Example. Known layouts differ in the names of their columns, so those are a table, not classes."""

import json
import re
import string
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightrft_like.config import DataConfig
from lightrft_like.data.parts import place_media
from lightrft_like.data.types import Example, MediaKind, Message, Row, RowError

_QUESTIONS = ("question", "problem", "question_text", "query")
_NAMES = {
    "prompt": ("prompt", "messages", "conversations", "conversation", "instruction", *_QUESTIONS, "input", "text"),
    "answer": ("answer", "reward_model.ground_truth", "ground_truth", "reference", "final_answer", "solution",
               "extra_info.reference", "target"),
    "completion": ("completion", "output", "response"),
    "system": ("system", "system_prompt"),
    "choices": ("choices", "options", "multi_choice"),
    "images": ("images", "decoded_image", "image", "image_path"),
    "videos": ("videos", "video", "video_path"),
    "audios": ("audios", "audio", "audio_path", "audio_id"),
}  # fmt: skip
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "model": "assistant", "function_call": "assistant", "observation": "tool"},
}
_KINDS: tuple[MediaKind, ...] = ("image", "video", "audio")


@dataclass(frozen=True)
class Layouts:
    config: DataConfig
    supervised: bool
    kinds: Collection[MediaKind]  # what the model takes; to a text model, "<video>" is just text

    @property
    def prompt_columns(self) -> tuple[str, ...]:
        mapped = self.config.columns.get("prompt")
        return (mapped.lower(),) if mapped else _NAMES["prompt"]

    def example(self, row: Row, base: Path) -> Example:
        lowered = {str(key).strip().lower(): value for key, value in row.items()}
        found = {role: self._find(lowered, role) for role in _NAMES}
        name, prompt = found["prompt"]
        if prompt is None:
            raise RowError(f"no prompt among the columns {list(row)}; fill it in, or set data.columns.prompt")
        choices = _choices(found["choices"][1])
        prompt = _prompt(name, prompt, lowered, choices)
        plain = isinstance(prompt, str)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        answer, completion = found["answer"][1], found["completion"][1]
        if self.supervised:
            messages = _with_target(messages, name, answer if completion is None else completion)
        elif name != "prompt" and len(messages) > 1 and messages[-1]["role"] == "assistant":
            prompt, completion = messages[:-1], _text(messages[-1]["content"])  # a finished dialogue
            messages = list(prompt)
        system = found["system"][1] or self.config.system_prompt
        if system and messages[0]["role"] not in ("system", "developer"):
            messages.insert(0, {"role": "system", "content": str(system)})
        listed = {kind: _parsed(found[f"{kind}s"][1]) for kind in _KINDS}
        if found["audios"][0] == "audio_id" and not Path(str(listed["audio"])).suffix:
            listed["audio"] = None  # MMAU keeps a path there, other sets an identifier
        # MATH-Vision joins a problem's figures in one file, and keeps a marker for each.
        collage = {"options", "subject", "level"} <= lowered.keys() and not isinstance(listed["image"], list)
        messages, media = place_media(messages, listed, self.kinds, base, lowered.get("sampling_rate"), collage)
        offered = {"answer": completion if answer is None else answer, "choices": choices}
        columns = {**lowered, **row, **{key: value for key, value in offered.items() if value is not None}}
        columns.pop("prompt", None)
        return Example(messages, media, prompt, columns, plain, _parsed(lowered.get("tools")) or None)

    def _find(self, row: Row, role: str) -> tuple[str, Any]:
        """The first of a role's columns that holds something, and its name."""
        names: tuple[str, ...] = _NAMES[role]
        if role in self.config.columns:
            mapped = self.config.columns[role]
            names = (mapped.strip().lower(),) if mapped else ()
        for name in names:
            value = row.get(name)
            if value is None and "." in name:
                value = row
                for key in name.split("."):
                    children = value.items() if isinstance(value, dict) else ()
                    value = next((child for label, child in children if label.lower() == key), None)
            if value is not None and not (isinstance(value, str) and not value.strip()):
                return name, value
            if role == "prompt" and isinstance(value, str):
                raise RowError(f"the column '{name}' is empty")
        return "", None


def _parsed(value: Any) -> Any:
    """Spreadsheets and some parquet files hold a list as its JSON text."""
    if isinstance(value, str) and re.match(r'\s*\[\s*[{"\]]', value):
        try:
            return json.loads(value)
        except ValueError:
            pass
    return value.tolist() if getattr(value, "dtype", None) == "object" else value


def _choices(value: Any) -> list[str] | None:
    value = _parsed(value)
    value = value.get("text") if isinstance(value, dict) else value
    return [str(option) for option in value] if isinstance(value, list | tuple) and value else None


def _prompt(name: str, value: Any, row: Row, choices: list[str] | None) -> str | list[Message]:
    if not isinstance(value, str) or re.match(r'\s*\[\s*\{\s*"(role|content|from|value)"', value):
        value = _parsed(value)
    if isinstance(value, list | tuple) and value:
        return [_message(message) for message in value]
    if not isinstance(value, str):
        raise RowError(f"the column '{name}' must hold text or a list of messages, not {value!r:.60}")
    if choices and name in _QUESTIONS:
        value += "".join(f"\n({letter}) {text}" for letter, text in zip(string.ascii_uppercase, choices, strict=False))
    if name == "instruction":  # Alpaca
        value = f"{value}\n{row['input']}" if row.get("input") else value
        if history := _parsed(row.get("history")):
            turns = [text for pair in history for text in pair] + [value]
            return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
    return value


def _message(message: Any) -> Message:
    if not isinstance(message, dict):
        raise RowError(f"a message must have a role and a content, but one is {message!r:.60}")
    # Arrow gives every message the keys of all others, as None.
    fields = {key.lower(): value for key, value in message.items() if value is not None}
    role = fields.pop("role", fields.pop("from", None))
    content = _parsed_content(fields.pop("content", fields.pop("value", "" if "tool_calls" in fields else None)))
    if str(role).strip().lower() not in _ROLES:
        raise RowError(f"a message has the unknown role {role!r}")
    if not isinstance(content, str | list):
        raise RowError(f"a message's content must be text or a list of parts, not {content!r:.60}")
    return {"role": _ROLES[role.strip().lower()], "content": content, **fields}


def _parsed_content(content: Any) -> Any:
    return content if isinstance(content, str) else _parsed(content)


def _text(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def _with_target(messages: list[Message], name: str, target: Any) -> list[Message]:
    if name == "text" and target is None:
        return [{"role": "assistant", "content": messages[0]["content"]}]  # a document: all of it is trained
    if target is not None and (name == "prompt" or messages[-1]["role"] != "assistant"):
        # In a prompt-completion row, assistant turns of the prompt are examples, not targets.
        context = [{**message, "weight": 0} for message in messages] if name == "prompt" else messages
        target = _parsed(target) if isinstance(target, str) and '"role"' in target else target
        if isinstance(target, list) and target and isinstance(target[0], dict):
            return context + [_message(message) for message in target]
        return [*context, {"role": "assistant", "content": str(target)}]
    while messages and messages[-1]["role"] != "assistant":
        messages = messages[:-1]
    if not messages:
        raise RowError("nothing to train on: expected a completion, an assistant turn or a 'text' column")
    return messages
