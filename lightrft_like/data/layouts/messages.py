"""Messages as OpenAI, ShareGPT, ms-swift, LLaMA-Factory and hh-rlhf write them -> one normal form.

A message has a `role` (system, developer, user, assistant or tool) and a `content` (text, or a list of typed parts).
An assistant turn may have `reasoning_content`, `tool_calls`, and a `weight`, which is 0 if it is not trained.
A tool's turn has the `tool_call_id` and the `name` of its call, once `link_calls` has seen the whole conversation.
Other keys are metadata, and stay as they are.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from lightrft_like.data.layouts.cells import is_blank, parsed
from lightrft_like.data.layouts.function_calling import calls_of
from lightrft_like.data.media.markers import MEDIA_PARTS
from lightrft_like.data.types import Message, RowError

_CALL_ROLES = ("function_call", "tool_call")  # the content of such a message is the call
_ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "tool_plan")
_CALL_KEYS = ("tool_calls", "function_call")
_WEIGHT_KEYS = ("weight", "loss", "loss_weight", "loss_scale", "step_loss_mask", "train", "training")
# Keys that hold something for the model in a form that is not read, and what to write instead.
_UNREAD_KEYS = {
    **dict.fromkeys(("analysis", "cot", "rationale", "thinking_blocks"), "call it 'reasoning_content'"),
    **dict.fromkeys(("function_calls", "tool_call"), "write the calls as 'tool_calls'"),
    **dict.fromkeys(("tools", "functions"), "move it to the row's 'tools' column"),
    **dict.fromkeys(("tool_responses", "tool_results"), "write each result as a message with the role 'tool'"),
    **dict.fromkeys(("image", "images", "audio", "audios", "video", "videos"), "make it a typed part of the content"),
    **dict.fromkeys(("context", "documents", "parts"), "put it in the content"),
    "train_detail": "a turn is trained whole or not at all",
}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("reasoning", "thinking")
_CALL_PARTS = ("tool_call", "tool_use")
_PARTS = (*_TEXT_PARTS, *_REASONING_PARTS, *_CALL_PARTS, *MEDIA_PARTS)
# ms-swift and XTuner write a question and its answer as one object.
_EXCHANGE_ROLES = {**_ROLES, "input": "user", "output": "assistant"}

_LIST_OF_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["'](\w+)["']""")
_FIRST_KEYS = ("role", "content", "from", "value")
_TRANSCRIPT = re.compile(r"\s*Human:")
_SPEAKER = re.compile(r"(?:\A\s*|\r?\n\r?\n)(Human|Assistant):")


def holds_messages(value: Any) -> bool:
    """Whether a cell is a list of messages, perhaps written out as JSON, as opposed to text."""
    if isinstance(value, str):
        if not (opening := _LIST_OF_OBJECTS.match(value)):
            return False
        # The first key tells even if the JSON is broken, which must be an error and not a prompt.
        return opening[1].lower() in _FIRST_KEYS or (isinstance(items := parsed(value), list) and is_message(items[0]))
    value = parsed(value)
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], dict)


def is_message(value: Any) -> bool:
    """As opposed to an answer that happens to be JSON."""
    if not isinstance(value, dict):
        return False
    return {"from", "value"} <= value.keys() or ("role" in value and bool(value.keys() & {"content", *_CALL_KEYS}))


def text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "".join(part if isinstance(part, str) else part.get("text") or "" for part in content)


def messages_of(values: Sequence[Any]) -> list[Message]:
    """Calls that follow each other, or follow the assistant's words, become one turn."""
    messages: list[Message] = []
    has_calls = False
    for value in values:
        if _is_plain(value):
            messages.append({"role": value["role"], "content": value["content"]})
            continue
        for turn in _turns_in(value):
            message = message_of(turn)
            has_calls |= "tool_calls" in message
            only_calls = "tool_calls" in message and not message["content"] and "reasoning_content" not in message
            if only_calls and messages and messages[-1]["role"] == "assistant":
                messages[-1] = _with_calls(messages[-1], message)
            else:
                messages.append(message)
    return _one_result_per_call(messages) if has_calls else messages


def _is_plain(value: Any) -> bool:
    """Nearly every message is, and needs no further look."""
    if not isinstance(value, dict) or len(value) != 2:
        return False
    return value.get("role") in ("system", "user", "assistant") and isinstance(value.get("content"), str)


def _one_result_per_call(messages: list[Message]) -> list[Message]:
    """ShareGPT has one observation after parallel calls: a JSON list, with an item for each call."""
    split: list[Message] = []
    for index, message in enumerate(messages):
        calls = len(messages[index - 1].get("tool_calls", ())) if index else 0
        if calls > 1 and message["role"] == "tool" and not message.keys() & {"tool_call_id", "name"}:
            alone = index + 1 == len(messages) or messages[index + 1]["role"] != "tool"
            results = parsed(text_of(message["content"]))
            if alone and isinstance(results, list) and len(results) == calls and isinstance(message["content"], str):
                split += [
                    message | {"content": result if isinstance(result, str) else _json(result)} for result in results
                ]
                continue
        split.append(message)
    return split


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _turns_in(value: Any) -> list[Any]:
    if not isinstance(value, dict) or "role" in value or not value or not value.keys() <= _EXCHANGE_ROLES.keys():
        return [value]
    turns = [{"role": _EXCHANGE_ROLES[key], "content": text} for key, text in value.items() if not is_blank(text)]
    # Arrow and some JSON writers sort the keys.
    return sorted(turns, key=lambda turn: {"system": 0, "user": 1}.get(turn["role"], 2))


def _with_calls(turn: Message, later: Message) -> Message:
    if turn.get("weight", 1) != later.get("weight", 1):
        raise RowError("the messages of one assistant turn have different loss weights; give all of them the same")
    return turn | {"tool_calls": turn.get("tool_calls", []) + later["tool_calls"]}


def message_of(message: Any) -> Message:
    if not isinstance(message, dict):
        raise RowError(f"a message must have a role and a content, but one is {message!r:.60}")
    fields = {str(key).lower(): value for key, value in message.items() if value is not None}
    given_role = fields.pop("role", fields.pop("from", None))
    label = str(given_role).strip().lower()
    if label not in _ROLES:
        raise RowError(f"a message has the unknown role {given_role!r}")
    role = _ROLES[label]
    content = fields.pop("content") if "content" in fields else fields.pop("value", None)
    if label in _CALL_ROLES and content is not None:
        content = _call_parts(content)
    elif isinstance(content, str) and not fields:
        return {"role": role, "content": content}

    content, reasonings, calls = _split_content(role, content)
    reasonings += [fields.pop(key) for key in _REASONING_KEYS if key in fields]
    for key in _CALL_KEYS:
        if (more := calls_of(fields.pop(key, None))) and calls:
            raise RowError(f"a message has tool calls in '{key}', and others beside them")
        calls += more
    extras = _reasoning(reasonings) | ({"tool_calls": calls} if calls else {})
    if extras and role != "assistant":
        raise RowError(f"a {role} message has {' and '.join(extras)}, which only the assistant's turns can have")
    if not is_blank(refusal := fields.pop("refusal", None)):
        if content and content != refusal:
            raise RowError("a message has both a content and a 'refusal'; keep one")
        content = str(refusal)
    if content is None and not extras:
        raise RowError(f"a {role} message has no content")
    return {"role": role, "content": content or "", **extras, **_other_keys(role, fields, extras)}


def _call_parts(content: Any) -> list[Any]:
    """LLaMA-Factory lets the reasoning stand before the call, in the same string."""
    if isinstance(content, str) and content.lstrip().startswith("<think>"):
        reasoning, end, call = content.partition("</think>")
        if end:
            return [{"type": "text", "text": reasoning + end}, {"type": "tool_call", "value": call}]
    return [{"type": "tool_call", "value": content}]


def _split_content(role: str, content: Any) -> tuple[str | list[Any] | None, list[Any], list[Any]]:
    """The text and media of a content, its reasoning, and its calls."""
    if content is None or isinstance(content, str):
        return content, [], []
    content = parsed(content)
    if role == "tool" and not _is_parts(content):
        return _json(content), [], []
    if not isinstance(content, list):
        raise RowError(f"a message's content must be text or a list of parts, not {content!r:.60}")
    shown: list[Any] = []
    reasoning = ""
    calls: list[Any] = []
    for part in content:
        label = part.get("type") if isinstance(part, dict) else None
        if label in _CALL_PARTS:
            calls += calls_of(part.get("value") or part.get("tool_call") or part)
        elif label in _REASONING_PARTS:
            if calls or text_of(shown).strip():
                raise RowError("a message has reasoning after its text or calls; chat templates put it first")
            reasoning += _part_text(part)
        else:
            shown.append(_shown_part(part))
            if calls and text_of(shown[-1:]).strip():
                raise RowError("a message has text after a tool call; chat templates put it before the calls")
    if (reasoning or calls) and all(isinstance(part, str) or part.get("type") == "text" for part in shown):
        return text_of(shown), [reasoning], calls
    return shown, [reasoning], calls


def _is_parts(content: Any) -> bool:
    """As opposed to a list that a tool returned."""
    if not isinstance(content, list) or not content:
        return False
    return all(isinstance(part, dict) and part.get("type") in _PARTS for part in content)


def _part_text(part: dict[str, Any]) -> str:
    for key in ("text", "value", part["type"]):
        if isinstance(part.get(key), str):
            return part[key]
    raise RowError(f"a message part has no text: {part!r:.80}")


def _shown_part(part: Any) -> Any:
    """LLaMA-Factory's v1 files keep every part's text or path under `value`."""
    if isinstance(part, str):
        return part
    label = part.get("type") if isinstance(part, dict) else None
    if label in _TEXT_PARTS:
        return {"type": "text", "text": _part_text(part)}
    if label not in _PARTS:
        raise RowError(f"unknown message part {part!r:.80}")
    return part if part.get("value") is None else {"type": label, label: part["value"]}


def _reasoning(values: list[Any]) -> dict[str, Any]:
    """Servers often give the same reasoning under two keys."""
    texts = [value for value in values if value and not is_blank(value)]
    if not all(isinstance(text, str) for text in texts):
        raise RowError(f"a message's reasoning must be text, not {texts!r:.60}")
    if len({text.strip() for text in texts}) > 1:
        raise RowError(f"a message has two reasonings that differ: {texts[0]!r:.40} and {texts[-1]!r:.40}")
    return {"reasoning_content": texts[0]} if texts else {}


def _other_keys(role: str, fields: dict[str, Any], extras: dict[str, Any]) -> dict[str, Any]:
    """The weight, a result's id and name, and metadata."""
    for key, value in fields.items():
        if key in _UNREAD_KEYS and not _is_empty(value):
            raise RowError(f"a message has '{key}', which would not reach the model; {_UNREAD_KEYS[key]}")
    if fields.get("channel") == "analysis" or (fields.get("reasoning_details") and "reasoning_content" not in extras):
        raise RowError("a message has reasoning in a form that is not read; give it as 'reasoning_content'")
    weights = {_weight(key, fields[key]) for key in _WEIGHT_KEYS if key in fields}
    if len(weights) > 1:
        raise RowError(f"a message has loss weights that differ: {sorted(weights)}")
    kept = {key: value for key, value in fields.items() if key not in _WEIGHT_KEYS[1:]}
    # A `weight` that is a number stays as it was written, since a checkpoint holds a checksum of the messages.
    for weight in weights:
        if kept.get("weight", 1) != weight and (role == "assistant" or "weight" in kept):
            kept["weight"] = weight
    for key in ("tool_call_id", "name"):
        if is_blank(kept.get(key)):
            kept.pop(key, None)
        else:
            kept[key] = str(kept[key])
    return kept


def _is_empty(value: Any) -> bool:
    value = parsed(value)
    return is_blank(value) or (isinstance(value, list | dict) and not value)


def _weight(key: str, value: Any) -> float:
    try:
        number = float({"true": 1, "false": 0}.get(str(value).strip().lower(), value))
    except (TypeError, ValueError):
        raise RowError(f"a message's '{key}' must be 0, 1, true or false, not {value!r:.40}") from None
    return int(number) if number in (0, 1) else number


def check_weights(messages: list[Message]) -> None:
    """For turns that are to be trained."""
    for message in messages:
        if message["role"] == "assistant" and message.get("weight", 1) not in (0, 1):
            raise RowError(f"a turn has the loss weight {message['weight']}, but only 0 and 1 are supported")


def transcript_of(text: str) -> list[Message] | None:
    """The turns of hh-rlhf's "Human: ... Assistant: ...", or None for any other text."""
    if not _TRANSCRIPT.match(text):
        return None
    _, *pieces = _SPEAKER.split(text)
    speakers, texts = pieces[::2], pieces[1::2]
    if "Assistant" not in speakers:
        return None
    return [{"role": _ROLES[who.lower()], "content": said.strip()} for who, said in zip(speakers, texts, strict=True)]
