"""Reading a row's `answer`, its key, whatever type the cell has."""

import ast
import json
import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

from lightrft_like.answers import conclusion, final_answer
from lightrft_like.errors import UserError
from lightrft_like.rewards.matching.text import standard_number

# The fields in which Search-R1, SQuAD, TriviaQA and others keep their accepted answers.
_ANSWER_FIELDS = ("answer", "answers", "target", "text", "value", "aliases", "ground_truth", "golden_answers")
_LIST_AS_TEXT = re.compile(r"""\[\s*+["'].*["']\s*+\]""", re.DOTALL)
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_DICT_AS_TEXT = re.compile(r"""\{\s*+["'].*\}""", re.DOTALL)
_NUMPY_ARRAY = re.compile(r"array\((\[[^\[\]]*+\])(?:,\s*+dtype=[^()]*+)?\)")  # as pandas writes a list in a dict


class UnusableKey(UserError):
    """A key against which no response can be graded."""


def references_of(answer: Any) -> list[str]:
    """The accepted answers in a key, which may be a number, a text, a worked solution, a list or a dict."""
    if isinstance(answer, Real):
        # Through str, because a float32 that is made a Python float gains digits.
        return [] if str(answer) == "nan" else [standard_number(str(answer))]
    if hasattr(answer, "tolist"):
        answer = answer.tolist()
    if isinstance(answer, str):
        answer = _parsed(answer.strip())
    if isinstance(answer, Mapping):
        answer = _answer_fields(answer)
    if isinstance(answer, list | tuple):
        return [reference for item in answer for reference in references_of(item)]
    text = "" if answer is None else str(answer).strip()
    if not text:
        return []
    return [standard_number(final_answer(conclusion(text)) or text)]


def _answer_fields(answer: Mapping[Any, Any]) -> list[Any]:
    fields = [answer[name] for name in _ANSWER_FIELDS if name in answer]
    if not fields:
        raise UnusableKey(
            f"the answer is a dict with the fields {list(answer)}, and a built-in reward reads only "
            f"{', '.join(_ANSWER_FIELDS)}; name the field in data.columns.answer, as in COLUMN.FIELD"
        )
    return fields


def _parsed(text: str) -> Any:
    """The list of texts or the dict of answers that a CSV cell spells out; any other text stays as it is."""
    if _LIST_AS_TEXT.fullmatch(text):
        # Item by item, because NumPy writes no commas between them.
        return [_literal(item) or item[1:-1] for item in _QUOTED.findall(text)]
    if _DICT_AS_TEXT.fullmatch(text):
        value = _literal(_NUMPY_ARRAY.sub(r"\1", text))
        if isinstance(value, dict) and any(name in value for name in _ANSWER_FIELDS):
            return value
    return text


def _literal(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    return None
