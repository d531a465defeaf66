"""How a template takes tool calls, and how they are read back from a response."""

import ast
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing import parse_response

from lightrft_like.data.chat.template import ANSWER, Template, Tools
from lightrft_like.data.types import Message

# A made-up call. Its keys are in alphabetical order, since some templates sort them.
NAME, NUMBER, FIRST_VALUE, LAST_VALUE = "zq_name_qz", 73519, "zq_first_qz", "zq_last_qz"
ARGUMENTS = {"zq_key_a": FIRST_VALUE, "zq_key_b": NUMBER, "zq_key_c": LAST_VALUE}
_TYPES = {key: {"type": "integer" if value == NUMBER else "string"} for key, value in ARGUMENTS.items()}
PROBE_TOOL = {
    "type": "function",
    "function": {"name": NAME, "description": ".", "parameters": {"type": "object", "properties": _TYPES}},
}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any] | None  # None if the call cannot be read
    id: str | None = None  # in the few families whose model writes one


def call_id(index: int) -> str:
    return f"call{index:05d}"


def calling(name: str, arguments: dict[str, Any], identifier: str = call_id(0)) -> dict[str, Any]:
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}


class CallFormat:
    """What the template needs in order to write a call, and what it can write."""

    def __init__(self, template: Template) -> None:
        self.with_text = True
        for self._as_json in (False, True):  # whether the template takes arguments as JSON text
            text = template.probe([self.for_template(self.probe_turn())])
            # One that expects text would print a dict as Python does.
            self.writes = NAME in text and LAST_VALUE in text and str(ARGUMENTS) not in text
            if self.writes:
                break
        two = template.probe([self.for_template(self.probe_turn([calling(NAME, ARGUMENTS, call_id(1))]))])
        self.parallel = two.count(LAST_VALUE) == 2  # several calls in one turn
        self.between_calls = two.partition(LAST_VALUE)[2].partition(FIRST_VALUE)[0] if self.parallel else ""
        self.any_id = NAME in template.probe([self.for_template(self.probe_turn([], "call_0"))])
        remark = template.probe([self.for_template(self.probe_turn() | {"content": ANSWER})])
        self.with_text = ANSWER in remark and LAST_VALUE in remark  # text and calls in one turn

    @staticmethod
    def probe_turn(earlier: Sequence[dict[str, Any]] = (), identifier: str = call_id(0)) -> Message:
        return {"role": "assistant", "content": "", "tool_calls": [*earlier, calling(NAME, ARGUMENTS, identifier)]}

    @staticmethod
    def probe_result() -> Message:
        return {"role": "tool", "content": ".", "name": NAME, "tool_call_id": call_id(0)}

    def for_template(self, turn: Message) -> Message:
        if not turn.get("tool_calls"):
            return turn
        if self._as_json:
            turn = turn | {"tool_calls": list(map(_with_json_arguments, turn["tool_calls"]))}
        return turn if self.with_text else turn | {"content": ""}


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def with_short_ids(message: Message) -> Message:
    """For templates that take only nine letters and digits. A call and its result still have the same id."""

    def short(identifier: str) -> str:
        fits = len(identifier) == 9 and identifier.isalnum()
        return identifier if fits else hashlib.sha256(identifier.encode()).hexdigest()[:9]

    if "tool_call_id" in message:
        return message | {"tool_call_id": short(message["tool_call_id"])}
    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in calls]}
    return message


def read_calls(text: str, response_template: dict[str, Any], tools: Tools) -> tuple[str, list[ToolCall]]:
    """The text beside the calls, and the calls."""
    try:
        message = parse_response(text, response_template, prefix="", tools=list(tools or ()))
    except (ValueError, KeyError, TypeError, RecursionError):
        return "", [ToolCall("", None)]
    found = message.get("tool_calls") or []
    calls = [call for entry in (found if isinstance(found, list) else [found]) for call in _calls_in(entry)]
    return message.get("content") or "", calls


def _calls_in(entry: Any) -> list[ToolCall]:
    """One region of a response, as a response template gives it. It may hold several calls."""
    if isinstance(entry, list) and entry:
        return [call for item in entry for call in _calls_in(item)]
    if not isinstance(entry, dict):
        return [ToolCall("", None)]
    if entry.keys() == {"python"}:
        return _python_calls(entry["python"])
    function = entry.get("function", entry)
    if function is not entry and not (isinstance(function, dict) and "name" in function):
        return _calls_in(function)
    arguments: Any = next((function[key] for key in ("arguments", "parameters", "args") if key in function), {})
    name, identifier = function.get("name"), function.get("id", entry.get("id"))
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        return [ToolCall(name if isinstance(name, str) else "", None)]
    return [ToolCall(name, arguments, identifier if isinstance(identifier, str) else None)]


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        constants = {"true": True, "false": False, "null": None}
        return ast.Constant(constants[node.id]) if node.id in constants else node


def _python_calls(source: str) -> list[ToolCall]:
    """`[f(a=1), g()]`, or a call on each line. Nothing is run: only literals are read."""
    calls = []
    try:
        for statement in ast.parse(source.strip()).body:
            value: Any = getattr(statement, "value", None)
            for call in value.elts if isinstance(value, ast.List) else [value]:
                if not isinstance(call, ast.Call) or call.args:
                    raise ValueError("not a call with named arguments")
                arguments = {str(k.arg): ast.literal_eval(_JsonConstants().visit(k.value)) for k in call.keywords}
                calls.append(ToolCall(ast.unparse(call.func).replace(" - ", "-"), arguments))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return [ToolCall("", None)]
    return calls
