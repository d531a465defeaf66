"""Random access to the rows of one file or in-memory collection."""

import csv
import json
import re
from array import array
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightrft_like.data.types import Row, RowError
from lightrft_like.errors import UserError

_SHEET_ERROR = re.compile(r"#(N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)")
_DECIMAL_COMMA = re.compile(r"-?\d+([.\s]\d{3})*,\d+")  # locales that have one do not separate by commas
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+")


class Table:
    """Rows in any sequence."""

    def __init__(self, name: str, rows: Any, base: Path, lines: Sequence[int] | None = None) -> None:
        self.name, self.rows, self.lines = name, rows, lines
        self.base = base  # media paths are relative to this

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, index: int) -> str:
        return f"{self.name}, row {index + 1}" + (f" (line {self.lines[index]})" if self.lines else "")

    def row(self, index: int) -> Row:
        row = self.rows[index]
        if isinstance(row, RowError):
            raise row
        if isinstance(row, str):
            return {"prompt": row}
        if not isinstance(row, Mapping):
            raise RowError(f"expected an object with named columns, not {type(row).__name__}")
        return dict(row)


class ArrowRows:
    """A `datasets.Dataset` with its media left encoded. Rows read in order come from a block, which is faster."""

    _BLOCK = 64

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset.with_format(None)  # a copy: the user's object keeps its features
        _keep_encoded(self.dataset.info.features)
        self._block: tuple[int, dict[str, list[Any]]] = (0, self.dataset[: self._BLOCK])
        self._previous = -1

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Row:
        start, columns = self._block
        in_order, self._previous = index == self._previous + 1, index
        if not start <= index < start + self._BLOCK:
            if not in_order:
                return self.dataset[index]
            start, columns = self._block = index, self.dataset[index : index + self._BLOCK]
        return {name: values[index - start] for name, values in columns.items()}


def _keep_encoded(feature: Any) -> None:
    if type(feature).__name__ in ("Image", "Audio", "Video"):
        feature.decode = False
    elif isinstance(feature, dict):
        for child in feature.values():
            _keep_encoded(child)
    elif hasattr(feature, "feature"):
        _keep_encoded(feature.feature)


class JsonLines:
    """Only the lines' offsets stay in memory, and the last block of whole lines that was read."""

    _BLOCK = 2**14

    def __init__(self, path: Path) -> None:
        self.path, self._block = path, (0, b"")
        self.offsets, self.lines = array("q"), array("q")
        offset = 0
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.strip(b" \t\r\n\xef\xbb\xbf"):
                    self.offsets.append(offset)
                    self.lines.append(number)
                offset += len(line)

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, index: int) -> Any:
        (start, block), offset = self._block, self.offsets[index]
        if not start <= offset < start + len(block):
            with self.path.open("rb") as file:
                file.seek(offset)
                start, block = self._block = offset, file.read(self._BLOCK) + file.readline()
        line = block[offset - start : block.find(b"\n", offset - start) + 1 or None]
        try:
            return json.loads(line.decode().removeprefix("\N{BYTE ORDER MARK}"))
        except UnicodeDecodeError:
            raise RowError("this is not UTF-8 text; save the file as UTF-8") from None
        except json.JSONDecodeError as error:
            raise RowError(_json_fault(error)) from None


def _json_fault(error: json.JSONDecodeError) -> str:
    """It shows the place, since the parser has no word for a code fence, a comment, a stray comma or a lone CR."""
    return f"not valid JSON: {error.msg} (column {error.colno}), near {error.doc[max(0, error.pos - 20) :][:40]!r}"


def read_json(path: Path) -> Table:
    """A line per row or one document, whichever the suffix claims."""
    lines = JsonLines(path)
    try:
        several = len(lines) > 1 or path.suffix.lower() != ".json"
        if len(lines) == 0 or (several and not isinstance(lines[0], list)):
            return Table(str(path), lines, path.parent, lines.lines)
    except RowError:
        pass  # the first line is no value by itself: a document over many lines, or a broken row
    try:
        document = json.loads(path.read_text(encoding="utf-8-sig"))
    except json.JSONDecodeError as error:
        if path.suffix.lower() != ".json":
            return Table(str(path), lines, path.parent, lines.lines)
        raise UserError(f"{path}, line {error.lineno}: {_json_fault(error)}") from None
    if isinstance(document, dict) and _is_frame(document):
        numbers = dict.fromkeys(number for column in document.values() for number in column)
        document = [{name: column.get(number) for name, column in document.items()} for number in numbers]
    if isinstance(document, dict):
        lists = [value for value in document.values() if isinstance(value, list) and value]
        wrapped = len(lists) == 1 and isinstance(lists[0][0], dict) and not {"role", "from"} & lists[0][0].keys()
        document = lists[0] if wrapped else [document]
    return Table(str(path), document if isinstance(document, list) else [document], path.parent)


def _is_frame(document: dict[str, Any]) -> bool:
    """pandas' `to_json` writes each column as an object, by row number."""
    return bool(document) and all(
        isinstance(column, dict) and column and all(map(str.isdecimal, column)) for column in document.values()
    )


def read_csv(path: Path, prompt_columns: Collection[str], answer_columns: Collection[str] = ()) -> Table:
    """The header is the widest early row that names a prompt column, under any usual separator.

    The first cell does not count, since pandas leaves it blank above its index.
    """
    csv.field_size_limit(2**31 - 1)
    headers = [
        (sum(map(bool, cells[1:])), -line, separator == ",", separator, cells)
        for separator in ",;\t|"
        for line, cells in _records(path, separator, limit=20)
        if any(cell.strip().lower() in prompt_columns for cell in cells)
    ]
    if not headers:
        raise UserError(f"{path}: no header row names a prompt column; rename it 'prompt' or set data.columns.prompt")
    _, start, _, separator, header = max(headers)
    names = [cell.strip() for cell in header]
    if repeated := {name for name in names if name and names.count(name) > 1}:
        raise UserError(f"{path}, line {-start}: the column '{repeated.pop()}' appears twice")
    width = max(index for index, name in enumerate(names) if name) + 1
    answers = [name for name in names if name.lower() in answer_columns]
    rows: list[Row | RowError] = []
    lines = []
    for line, cells in _records(path, separator):
        if line > -start and any(cell.strip() for cell in cells) and cells not in (header, ["```"]):
            lines.append(line)
            if len(cells) < width or any(cell.strip() for cell in cells[width:]):
                rows.append(RowError(f"{len(cells)} fields, but the header has {width}; check quotes and separators"))
            else:
                row = {name: cell or None for name, cell in zip(names, cells, strict=False) if name}
                rows.append(_misread(row, answers, separator) or row)
    return Table(str(path), rows, path.parent, lines)


def _misread(row: Row, answers: Sequence[str], separator: str) -> RowError | None:
    """What a spreadsheet leaves that would pass for text, and make every right answer wrong."""
    for name, cell in row.items():
        if cell and name in answers and _SHEET_ERROR.fullmatch(cell):
            return RowError(f"its {name} is the spreadsheet error {cell}")
        thousands = separator != ";" and _THOUSANDS.fullmatch(str(cell).strip())
        if cell and name in answers and separator != "," and _DECIMAL_COMMA.fullmatch(cell.strip()) and not thousands:
            return RowError(f"its {name}, '{cell}', may have a decimal comma; write 1200.5, 1200, or a list as '3, 5'")
    return None


def _records(path: Path, separator: str, limit: int | None = None) -> Iterator[tuple[int, list[str]]]:
    """Each record with the line that it starts on. Line ends inside a cell become plain newlines."""
    with path.open(encoding="utf-8-sig") as file:
        reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=limit is None)
        line = 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
                if limit and line > limit:
                    return
        except csv.Error as error:
            raise UserError(f"{path}, line {line}: a quoted field is not closed properly ({error})") from None
