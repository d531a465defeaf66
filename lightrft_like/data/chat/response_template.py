"""A response template for transformers' parser, learnt from how the chat template writes a made-up tool call.

Few tokenizers ship one. Calls come in four syntaxes:

    a JSON object with the name inside   <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>
    a name, then a JSON object           [TOOL_CALLS]f[ARGS]{"a": 1}
    a name, then tagged values           <function=f><parameter=a>1</parameter></function>
    Python                               <function_calls>f(a=1)</function_calls>
"""

import re
from typing import Any

from lightrft_like.data.chat.tool_calls import ARGUMENTS, FIRST_VALUE, LAST_VALUE, NAME, NUMBER

Field = dict[str, Any]
_FIRST_KEY, _NUMBER_KEY, _ = ARGUMENTS
_NAME_PATTERN = r"[\w.-]+"
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def learn_response_template(written: str) -> dict[str, Any] | None:
    """`written` is the made-up call, without the reasoning before it and the end token after it."""
    head, _, rest = written.partition(_FIRST_KEY)
    before_name, named, after_name = head.rpartition(NAME)
    if not named or LAST_VALUE not in rest:
        return None
    quote = rest.partition(FIRST_VALUE)[0].partition(":")[2].strip()
    after_value = rest.partition(LAST_VALUE)[2]
    if "{" in before_name:
        field = _name_inside_json(before_name, after_name, after_value)
    elif after_name.strip() == "(":
        field = _python(before_name, after_value)
    elif "{" in after_name:
        field = _name_then_json(before_name, quote, after_value)
    else:
        field = _name_then_tags(before_name, after_name, rest)
    content = {"content": "text", "repeats": True, "join": "\n"}
    return {"start_anchor_pattern": r"\A", "fields": {"tool_calls": field | {"repeats": True}, "content": content}}


def _name_inside_json(before_name: str, after_name: str, after_value: str) -> Field:
    lead = before_name.rpartition("{")[0].rstrip().removesuffix("[")
    field = {"content": "json", "content_args": {"allow_non_json": True}, "transform": {"function": "{content}"}}
    if not lead.strip():
        # Only its keys tell Llama's call from other JSON. The model may begin with a token and a "type" of its own.
        keys = _loose(before_name.partition("{")[2] + NAME + after_name.partition("{")[0]).replace(":", r"\s*:")
        return field | {"open_pattern": rf'(?:<\|\w+\|>)?(?=\{{\s*(?:"type":\s*"function",\s*)?{keys})'}
    tail = after_value.rpartition("}")[2].lstrip().removeprefix("]")
    return field | {"open_pattern": _opener(lead), "close_pattern": _closer(tail, lead)}


def _name_then_json(lead: str, quote: str, after_value: str) -> Field:
    options: Field = {"allow_non_json": True}
    if quote != '"':  # Gemma 4 has bare keys, and a token of its own for quotes
        options |= {"unquoted_keys": True, "string_delims": [[quote, quote]]}
    return {
        # gpt-oss writes the words between the name and the object in more than one order.
        "open_pattern": rf"{_opener(lead)}(?P<name>{_NAME_PATTERN})(?:[^{{]{{0,80}}(?=\{{))?",
        "close_pattern": _closer(after_value.partition("}")[2], lead),
        "content": "json",
        "content_args": options,
        "transform": _NAMED,
    }


def _name_then_tags(lead: str, after_name: str, rest: str) -> Field:
    before_text = rest.partition(FIRST_VALUE)[0]
    before_number = rest.partition(_NUMBER_KEY)[2].partition(str(NUMBER))[0]  # DeepSeek-V4 names a value's type there
    value_close, *tail = _tags(rest.partition(LAST_VALUE)[2]) or [""]
    key_open = (_tags(after_name) or [""])[-1]
    # A value keeps its own white space, all but the line breaks that the template puts round it.
    line_break = r"\n?" if before_text.endswith("\n") else ""
    pair = (
        rf"{_loose(key_open)}(?P<key>{_NAME_PATTERN})(?:{_loose(before_text)}|{_loose(before_number)})"
        rf"{line_break}(?:<!\[CDATA\[)?(?P<value>.*?)(?:\]\]>)?{line_break}{_loose(value_close)}"
    )
    return {
        "open_pattern": rf"{_opener(lead)}(?P<name>{_NAME_PATTERN})",
        "close_pattern": _closer("".join(tail), lead),
        "content": "xml-inline",
        "content_args": {"tag_pattern": pair},
        "transform": _NAMED,
    }


def _python(lead: str, after_value: str) -> Field:
    lead, tail = lead.rstrip().removesuffix("["), after_value.partition(")")[2].removeprefix("]")
    return {"open_pattern": _opener(lead), "close_pattern": _closer(tail, lead), "transform": {"python": "{content}"}}


def _tags(text: str) -> list[str]:
    """The text cut before each `<`."""
    return [piece for piece in re.split(r"(?=<)", text) if piece.strip()]


def _loose(literal: str) -> str:
    """A pattern for the text, whatever its white space and the function's name."""
    return r"\s*".join(map(re.escape, literal.split())).replace(NAME, _NAME_PATTERN)


def _opener(lead: str) -> str:
    """Only the last tag is required, since several calls may share those before it."""
    *shared, last = _tags(lead) or [""]
    return "".join(rf"(?:{_loose(tag)}\s*)?" for tag in shared) + rf"{_loose(last)}\s*"


def _closer(tail: str, lead: str) -> str:
    """A call ends at its first closing tag, or where the next call begins."""
    tags, next_call = _tags(tail), f"(?={_opener(lead)})"
    if not tags:
        return next_call
    required = 1 if tags[0].startswith("<") else 2  # DeepSeek closes a code fence first
    shared = "".join(rf"(?:\s*{_loose(tag)})?" for tag in tags[required:])
    return f"{_loose(''.join(tags[:required]))}{shared}|{next_call}"
