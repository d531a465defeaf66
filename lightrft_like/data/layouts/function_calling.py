"""Tool calls and tool descriptions, as data sets write them -> the one form that chat templates take.

A call is {"id": ..., "type": "function", "function": {"name": ..., "arguments": {...}}}.
A description is {"type": "function", "function": {"name": ..., "description": ..., "parameters": {...}}}.
"""

import itertools
import re
from typing import Any

from lightrft_like.data.layouts.cells import is_blank, parsed
from lightrft_like.data.types import Message, RowError

ToolCall = dict[str, Any]

_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
_CALL_KEYS = {"id", "call_id", "index", "type", "name", *_ARGUMENT_KEYS}
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_BETWEEN_TAGGED_CALLS = re.compile(r"</tool_call>\s*<tool_call>")


def calls_of(value: Any) -> list[ToolCall]:
    """From one call or a list of them, as objects or as JSON text. A call without an id gets one in `link_calls`."""
    if is_blank(value):
        return []
    if isinstance(value, str) and value.lstrip().startswith("<tool_call>"):
        inner = value.strip().removeprefix("<tool_call>").removesuffix("</tool_call>")
        value = _BETWEEN_TAGGED_CALLS.split(inner)
    value = parsed(value)
    return [_call_of(parsed(call)) for call in (value if isinstance(value, list | tuple) else [value])]


def _call_of(call: Any) -> ToolCall:
    function = parsed(call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or is_blank(function["name"]):
        raise RowError(f"a tool call must be an object with a name and arguments, but one is {call!r:.80}")
    name = function["name"]
    given = [function[key] for key in _ARGUMENT_KEYS if not is_blank(function.get(key))]
    if not given and (unknown := [key for key in function if key not in _CALL_KEYS and function[key] is not None]):
        raise RowError(f"the call to '{name}' has '{unknown[0]}', where 'arguments' is expected")
    arguments = parsed(given[0]) if given else {}
    if not isinstance(arguments, dict):
        raise RowError(f"the arguments of the call to '{name}' must be a JSON object, not {given[0]!r:.80}")
    call_id = call.get("id", call.get("call_id"))
    return {
        "id": None if is_blank(call_id) else str(call_id),
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def link_calls(messages: list[Message]) -> list[Message]:
    """Gives each call an id, and each tool's result the id and the name of the call that it answers."""
    if not any("tool_calls" in message for message in messages):
        return messages
    taken = {call["id"] for message in messages for call in message.get("tool_calls", ())}
    taken |= {message.get("tool_call_id") for message in messages}
    # Mistral's templates refuse an id that is not nine letters and digits.
    fresh_ids = (call_id for number in itertools.count(1) if (call_id := f"call{number:05d}") not in taken)
    linked: list[Message] = []
    unanswered: list[ToolCall] = []
    made_up: set[str] = set()
    for message in messages:
        if "tool_calls" in message:
            calls = [call | {"id": call["id"] or next(fresh_ids)} for call in message["tool_calls"]]
            made_up |= {call["id"] for call in calls} - taken
            unanswered = calls + unanswered  # a result without an id belongs to the latest turn
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and unanswered:
            call = unanswered.pop(_answered(message, unanswered, made_up))
            call["id"] = message.get("tool_call_id", call["id"])
            message = message | {"tool_call_id": call["id"], "name": message.get("name", call["function"]["name"])}
        linked.append(message)
    return linked


def _answered(result: Message, calls: list[ToolCall], made_up: set[str]) -> int:
    """The index of the call that a result answers: by its id, or else by its name, or else the first."""
    ids = [call["id"] for call in calls]
    call_id, name = result.get("tool_call_id"), result.get("name")
    if call_id in ids:
        return ids.index(call_id)
    possible = [index for index, known_id in enumerate(ids) if call_id is None or known_id in made_up]
    if not possible:
        raise RowError(f"a tool's result has the id '{call_id}', but the calls that await one have {ids}")
    return next((index for index in possible if calls[index]["function"]["name"] == name), possible[0])


def tools_of(value: Any) -> list[dict[str, Any]] | None:
    """From one description or a list of them, as objects, JSON text or Python functions."""
    if is_blank(value):
        return None
    value = parsed(value)
    return [_tool_of(parsed(tool)) for tool in (value if isinstance(value, list | tuple) else [value])] or None


def _tool_of(tool: Any) -> dict[str, Any]:
    if callable(tool):
        from transformers.utils import get_json_schema  # slow to import, and only rows from Python need it

        return get_json_schema(tool)
    function = parsed(tool.get("function") or tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError(
            f"a tool must be described by an object with a name, but one is {tool!r:.80}; "
            "data.columns {tools: null} ignores the column"
        )
    described = {}
    for key, value in function.items():
        if value is None or (key == "type" and value == "function"):
            continue
        if key in _SCHEMA_KEYS:
            described["parameters"] = _without_null_properties(parsed(value))
        else:
            described[key] = value
    return {"type": "function", "function": described}


def _without_null_properties(schema: Any) -> Any:
    """A null is no schema. It is another tool's parameter, in a file that was exported from Arrow."""
    if not isinstance(schema, dict) or not isinstance(schema.get("properties"), dict):
        return schema
    properties = {
        name: _without_null_properties(child) for name, child in schema["properties"].items() if child is not None
    }
    return schema | {"properties": properties}
