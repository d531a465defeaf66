"""Values as spreadsheets and pandas leave them -> the lists and blanks that were meant."""

import ast
import json
import math
import re
from typing import Any

from lightrft_like.data.types import Row, RowError


def is_blank(value: Any) -> bool:
    return (
        value is None or (isinstance(value, float) and value != value) or (isinstance(value, str) and not value.strip())
    )


def number_in(row: Row, name: str) -> float | None:
    if is_blank(value := row.get(name)):
        return None
    try:
        if math.isfinite(number := float(str(value))):
            return number
    except ValueError:
        pass
    raise RowError(f"its {name}, {value!r:.40}, is not a finite number")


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
