"""Values as spreadsheets and pandas leave them -> the lists and blanks that were meant."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightrft_like.data.files.limits import check_size, parse_json, parse_literal
from lightrft_like.data.types import Row, RowError


class ArrowRow(dict[str, Any]):
    """A row of Parquet or of a `Dataset`. Arrow gives each object in a column the keys of all the others, as None."""

    def __init__(self, cells: Mapping[str, Any], features: Mapping[str, Any]) -> None:
        super().__init__(cells)
        self.features = features


def unpadded_cell(row: Row, column: str) -> Any:
    """The cell without the None that Arrow added. In any other row a None was written on purpose, and stays."""
    value = row[column]
    if isinstance(row, ArrowRow):
        return _unpadded(value, row.features.get(column))
    if isinstance(value, np.ndarray):  # how pandas holds Arrow's lists
        return _unpadded(value, None)
    return value


def _unpadded(value: Any, feature: Any) -> Any:
    if isinstance(value, str) or type(feature).__name__ == "Json":  # a Json feature is stored as text, so it is exact
        return value
    if isinstance(value, dict):
        children = feature if isinstance(feature, dict) else {}
        return {key: _unpadded(child, children.get(key)) for key, child in value.items() if child is not None}
    if isinstance(value, list | np.ndarray):
        items = value if isinstance(value, list) else value.tolist()
        return [_unpadded(item, getattr(feature, "feature", None)) for item in items]
    return value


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
    if isinstance(value, list | dict):
        return value
    if isinstance(value, str) and _STRUCTURE.match(value):
        # numpy writes no commas between items, and Python would read neighbouring strings as one.
        for parse in (parse_json, lambda text: parse_literal(_NUMPY_GAP.sub(_comma, text.strip()))):
            try:
                result = parse(value)
            except (ValueError, SyntaxError, TypeError):
                continue
            check_size([result])
            return result
    return value.tolist() if getattr(getattr(value, "dtype", None), "kind", None) in ("O", "U") else value


_STRUCTURE = re.compile(r"""\s*(\[\s*[\[{"'\]\d]|\{\s*["'}])""")
_NUMPY_GAP = re.compile(r"""('(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|\})(\s+(?=['"{]))?""")


def _comma(match: re.Match[str]) -> str:
    return match[1] + ("," if match[2] else "")
