"""Rendering a conversation so that none of its text is lost. Templates drop what they do not know without a word."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from lightrft_like.data.chat.reasoning import ReasoningFormat
from lightrft_like.data.chat.template import Kwargs, Template, Tools, parts_of
from lightrft_like.data.chat.tool_calls import NAME, PROBE_TOOL, CallFormat, call_id, calling
from lightrft_like.data.types import Message, RowError

Rewrite = Callable[[Sequence[Message]], list[Message]]


class _Turn(NamedTuple):
    """What decides how a template treats a message, apart from its words."""

    role: str
    texts: int  # how many of its parts hold any text
    calls: int


class _Plan(NamedTuple):
    rewrites: tuple[Rewrite, ...]
    tools_as_text: bool


class Renderer:
    def __init__(self, template: Template, reasoning: ReasoningFormat, calls: CallFormat) -> None:
        self.template, self.reasoning, self.calls = template, reasoning, calls
        self._plan = lru_cache(maxsize=4096)(self._find_plan)  # the rows of a file have few shapes

    def render(self, messages: Sequence[Message], generation_prompt: bool, tools: Tools, kwargs: Kwargs) -> str:
        """Raises RowError if the template would leave out anything but the reasoning of earlier turns."""
        shape = tuple(_shape_of(self.reasoning.separated(m) if m.get("tool_calls") else m) for m in messages)
        plan = self._plan(shape, generation_prompt, bool(tools), json.dumps(kwargs, default=str) if kwargs else "{}")
        if isinstance(plan, str):
            raise RowError(plan)
        return self._apply(plan, messages, generation_prompt, tools, kwargs)

    def _apply(
        self, plan: _Plan, messages: Sequence[Message], generation_prompt: bool, tools: Tools, kwargs: Kwargs
    ) -> str:
        if tools and plan.tools_as_text:
            messages, tools = _with_tools_as_text(messages, tools), None
        for rewrite in plan.rewrites:
            messages = rewrite(messages)
        prepared = [
            self.calls.for_template(self.reasoning.for_template(m)) if m["role"] == "assistant" else m for m in messages
        ]
        return self.template.apply(prepared, generation_prompt, tools, kwargs)

    def _find_plan(
        self, shape: tuple[_Turn, ...], generation_prompt: bool, has_tools: bool, kwargs: str
    ) -> _Plan | str:
        """The least rewriting with which a marker in place of each text survives; or why there is none."""
        messages, markers = self._marked(shape)
        if has_tools:
            markers[NAME] = "its tools; data.columns {tools: null} allows that"
        problems = []
        for plan in self._plans(shape, has_tools):
            try:
                text = self._apply(
                    plan, messages, generation_prompt, [PROBE_TOOL] if has_tools else None, json.loads(kwargs)
                )
            except RowError as error:
                problems.append(str(error))
                continue
            if not (lost := [what for marker, what in markers.items() if marker not in text]):
                return plan
            problems.append(f"the model's chat template would leave out {lost[0]}")
        return problems[-1]  # what is left when all that can be rewritten has been

    def _plans(self, shape: tuple[_Turn, ...], has_tools: bool) -> Iterator[_Plan]:
        rewrites: list[tuple[Rewrite, ...]] = [(), (_developer_as_system,), (_system_in_user_turn,)]
        if not any(turn.calls for turn in shape):  # then a result is just text that the model is shown
            rewrites += [(*earlier, _results_as_user_turns) for earlier in rewrites]
        # DeepSeek's templates write calls, and leave it to the system prompt to describe the tools.
        for tools_as_text in [False, True] if has_tools and self.calls.writes else [False]:
            for steps in rewrites:
                yield _Plan(steps, tools_as_text)

    def _marked(self, shape: tuple[_Turn, ...]) -> tuple[list[Message], dict[str, str]]:
        """A conversation of this shape; and its markers, each with what it stands for."""
        messages: list[Message] = []
        markers: dict[str, str] = {}
        unanswered: list[dict[str, Any]] = []
        for number, turn in enumerate(shape, 1):
            texts = [f"zq_text_{number}_{part}_qz" for part in range(turn.texts)]
            message: Message = {"role": turn.role, "content": [{"type": "text", "text": t} for t in texts] or ""}
            if turn.calls:
                values = [f"zq_value_{number}_{index}_qz" for index in range(turn.calls)]
                unanswered = [calling("f", {"a": v}, call_id(len(markers) + i)) for i, v in enumerate(values)]
                message["tool_calls"] = list(unanswered)
                markers |= dict.fromkeys(values, f"a tool call of message {number}")
            if turn.role == "tool":
                message |= {"name": "f", "tool_call_id": unanswered.pop(0)["id"] if unanswered else call_id(0)}
            if not turn.calls:
                markers |= dict.fromkeys(texts, f"the text of message {number}, whose role is '{turn.role}'")
            else:
                markers |= dict.fromkeys(texts, f"the text beside the tool calls of message {number}")
            messages.append(message)
        return messages, markers


def _shape_of(message: Message) -> _Turn:
    content = message["content"]
    texts = bool(content) if isinstance(content, str) else sum(bool(part.get("text")) for part in content)
    return _Turn(message["role"], int(texts), len(message.get("tool_calls") or ()))


def _developer_as_system(messages: Sequence[Message]) -> list[Message]:
    return [message | {"role": "system"} if message["role"] == "developer" else message for message in messages]


def _system_in_user_turn(messages: Sequence[Message]) -> list[Message]:
    """System text opens the user's next turn, as it does in the templates of Gemma 3 and Mistral."""
    result: list[Message] = []
    for message in messages:
        while message["role"] == "user" and result and result[-1]["role"] in ("system", "developer"):
            message = _joined(result.pop(), message)
        result.append(message)
    return _developer_as_system(result)


def _results_as_user_turns(messages: Sequence[Message]) -> list[Message]:
    result: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            message = {"role": "user", "content": message["content"]}
            if result and result[-1]["role"] == "user":
                message = _joined(result.pop(), message)
        result.append(message)
    return result


def _joined(first: Message, second: Message) -> Message:
    """`second`, with the content of `first` and an empty line before its own."""
    parts: list[dict[str, Any]] = []
    for part in [*parts_of(first), {"type": "text", "text": "\n\n"}, *parts_of(second)]:
        if parts and parts[-1]["type"] == part["type"] == "text":  # some templates trim each part
            part = {"type": "text", "text": parts.pop()["text"] + part["text"]}
        parts.append(part)
    return second | {"content": parts}


def _with_tools_as_text(messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    listing = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    description = {"role": "system", "content": f"You can call these tools:\n{listing}"}
    if messages[0]["role"] in ("system", "developer"):
        return [_joined(messages[0], description), *messages[1:]]
    return [description, *messages]


def one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """For models that make one call at a time: several calls and their results become a call and a result each."""
    result: list[Message] = []
    waiting: list[Message] = []
    for index, message in enumerate(messages):
        calls = message.get("tool_calls") or ()
        if len(calls) > 1:
            results = messages[index + 1 : index + 1 + len(calls)]
            by_id = {call["id"]: call for call in calls}
            answered = [by_id.pop(answer.get("tool_call_id"), None) for answer in results]
            if by_id or len(results) < len(calls):
                raise RowError(
                    f"the model makes one tool call a turn, and message {index + 1} has {len(calls)} without a result "
                    "for each"
                )
            later = {"role": "assistant", "content": "", "weight": message.get("weight", 1)}
            waiting = [later | {"tool_calls": [call]} for call in answered[1:]]
            result.append(message | {"tool_calls": answered[:1]})
        else:
            result.append(message)
            if waiting:
                result.append(waiting.pop(0))
    return result
