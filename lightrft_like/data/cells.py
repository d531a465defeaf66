"""Values as spreadsheets and pandas leave them -> the lists and blanks that were meant."""

import ast
import json
import re
from typing import Any


def is_blank(value: Any) -> bool:
    return (
        value is None or (isinstance(value, float) and value != value) or (isinstance(value, str) and not value.strip())
    )


def parsed(value: Any) -> Any:
    """A list or mapping, if the cell holds one as JSON, as Python's repr, or as an array of objects or strings."""
    if isinstance(value, str) and re.match(r"""\s*(\[\s*[\[{"'\]\d]|\{\s*["'])""", value):
        # numpy writes no commas between items, and Python would read neighbouring strings as one.
        for parse in (json.loads, lambda text: ast.literal_eval(_NUMPY_GAP.sub(_comma, text.strip()))):
            try:
                return parse(value)
            except (ValueError, SyntaxError, TypeError, RecursionError):
                pass
    return value.tolist() if getattr(getattr(value, "dtype", None), "kind", None) in ("O", "U") else value


_NUMPY_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\})(\s+(?=['"{]))?""")


def _comma(match: re.Match[str]) -> str:
    return match[1] + ("," if match[2] else "")
