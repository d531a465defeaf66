"""Reading tool calls in a model's own format, which is learnt from how its chat template writes a made-up call."""

import json
import os.path
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lightrft_like.data.encoding import Encoder
from lightrft_like.data.types import Message, RowError
from lightrft_like.errors import UserError

_NAME, _ARGUMENTS = "probe_name", {"key_a": "value_a", "key_b": "value_b"}
_ID = "call00001"  # some templates want nine letters and digits


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any] | None  # None if the call cannot be read


def calling(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"id": _ID, "type": "function", "function": {"name": name, "arguments": arguments}}


def probe_turns(encoder: Encoder, name: str = _NAME) -> list[Message]:
    """A made-up call whose last words are `value_b`. Some templates repeat its name in the result."""
    reply = encoder.message("assistant", "") | {"tool_calls": [calling(name, _ARGUMENTS)]}
    return [encoder.message("user", "a"), reply]


def tool_result(name: str) -> Message:
    """The fields beside its content that templates look for."""
    return {"name": name, "tool_call_id": _ID}


def _loosely(literal: str) -> str:
    return r"\s*".join(map(re.escape, literal.split()))


class ToolFormat:
    """Three families: a JSON object with the name inside; a name followed by JSON; a name followed by marked pairs."""

    def __init__(self, encoder: Encoder, tools: list[dict[str, Any]]) -> None:
        self.tokenizer, self.tools = encoder.tokenizer, tools
        self.own_parser = bool(getattr(self.tokenizer, "response_template", None))
        try:
            written = self.written(encoder, _NAME, _ARGUMENTS)
        except RowError:
            written = ""
        if _NAME not in written:
            raise UserError(
                "rollout.tools: the chat template cannot write a tool call; give one that can as model.chat_template"
            )
        if not self.own_parser:
            self._learn(written)
        if self.read(written, "") != [ToolCall(_NAME, _ARGUMENTS)]:
            raise UserError(
                f"rollout.tools: calls such as {written!r} cannot be read; give another model.chat_template"
            )

    def written(self, encoder: Encoder, name: str, arguments: dict[str, Any]) -> str:
        """A call, without what any reply would have before and after it."""
        question, reply = probe_turns(encoder)
        reply["tool_calls"] = [calling(name, arguments)]
        called, plain = (
            encoder.apply_template([question, turn]) for turn in (reply, encoder.message("assistant", "\0"))
        )
        before, _, after = plain.partition("\0")
        start = len(os.path.commonprefix([before, called]))  # noqa: RUF071 - not paths
        return encoder.without_end(called[start:].removesuffix(after).strip())

    def _learn(self, written: str) -> None:
        before, _, rest = written.partition(_NAME)
        self.family = "inside" if "{" in before else "json" if '"key_a"' in rest and '"key_a":' in rest else "pairs"
        if self.family == "inside":
            self.opener = before[: before.index("{")].strip().removesuffix("[").strip()
            return
        # Several calls may share the first of several opening tags.
        tags = [tag for tag in re.findall(r"<[^<>]*>?[^<>]*|[^<>]+", before) if tag.strip()]
        self.opener = before.strip() if len(tags) < 2 else "".join(tags[1:]).strip()
        self.head = re.compile(rf"{_loosely(self.opener)}\s*([\w.-]+)")
        if self.family == "pairs" and (
            parts := re.fullmatch(r"(.*)key_a(.*)value_a(.*)key_b.*value_b(.*)", rest, re.S)
        ):
            shut = os.path.commonprefix([parts[3], parts[4]]).strip()  # noqa: RUF071
            shut = shut[: shut.rindex(">") + 1] if ">" in shut else shut
            self.pair = re.compile(rf"(\w+)\s*{_loosely(parts[2])}\n?(.*?)\n?{_loosely(shut)}", re.S)
        else:
            self.pair = re.compile("(?!)")

    def read(self, text: str, prompt: str) -> list[ToolCall]:
        """`text` is a turn with its special tokens, but without its end marker."""
        if self.own_parser:
            try:
                calls = self.tokenizer.parse_response(text, prefix=prompt).get("tool_calls") or ()
                return [ToolCall(str(call["function"]["name"]), dict(call["function"]["arguments"])) for call in calls]
            except (ValueError, KeyError, TypeError):
                return [ToolCall("", None)]
        text = text.rpartition("</think>")[2]
        return list(self._objects(text) if self.family == "inside" else self._named(text))

    def _objects(self, text: str) -> Iterator[ToolCall]:
        if not self.opener and not text.lstrip().removeprefix("<|python_tag|>").startswith("{"):
            return
        for piece in text.split(self.opener)[1:] if self.opener else [text]:
            value = _first_json(piece, "[{")
            for call in value if isinstance(value, list) and value else [value]:
                call = call if isinstance(call, dict) else {}
                arguments = call.get("arguments", call.get("parameters", {}))
                if isinstance(call.get("name"), str) and isinstance(arguments, dict):
                    yield ToolCall(call["name"], arguments)
                elif self.opener:  # without one, JSON may just be the answer
                    yield ToolCall("", None)

    def _named(self, text: str) -> Iterator[ToolCall]:
        pieces = self.head.split(text)
        for name, body in zip(pieces[1::2], pieces[2::2], strict=True):
            if self.family == "json":
                yield ToolCall(name, _first_json(body, "{"))
            else:
                yield ToolCall(name, {key: self._typed(name, key, value) for key, value in self.pair.findall(body)})

    def _typed(self, name: str, key: str, text: str) -> Any:
        """Marked pairs hold text, whatever the parameter's type."""
        tool: Any = next((tool["function"] for tool in self.tools if tool["function"]["name"] == name), {})
        if tool.get("parameters", {}).get("properties", {}).get(key, {}).get("type", "string") == "string":
            return text
        try:
            return json.loads(text.lower() if text in ("True", "False") else text)
        except (ValueError, RecursionError):
            return text


def _first_json(text: str, openers: str) -> Any:
    start = min((text.index(opener) for opener in openers if opener in text), default=0)
    try:
        value = json.JSONDecoder(strict=False).raw_decode(text, start)[0]
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None
