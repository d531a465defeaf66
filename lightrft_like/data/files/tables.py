"""Random access to the rows of one file or in-memory collection."""

import csv
import json
import os
import re
import zlib
from array import array
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightrft_like.data.files import limits
from lightrft_like.data.files.compression import unpacked
from lightrft_like.data.files.names import format_of
from lightrft_like.data.layouts.cells import ArrowRow
from lightrft_like.data.types import Row, RowError
from lightrft_like.errors import UserError

_BLANK = b" \t\r\n\xef\xbb\xbf"  # with the bytes of a BOM
_SHEET_ERROR = re.compile(r"#(N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)")
_DECIMAL_COMMA = re.compile(r"-?\d+([.\s]\d{3})*,\d+")  # locales that have one do not separate by commas
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+")


class Table:
    """Rows in any sequence."""

    def __init__(self, name: str, rows: Any, base: Path, lines: Sequence[int] | None = None) -> None:
        self.name = name
        self.rows = rows
        self.lines = lines  # in a text file, the line on which each row starts
        self.base = base  # media paths are relative to this

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, index: int) -> str:
        return f"{self.name}, row {index + 1}" + (f" (line {self.lines[index]})" if self.lines else "")

    def row(self, index: int) -> Row:
        row = self.rows[index]
        if isinstance(row, RowError):
            raise row
        if not isinstance(row, (dict, str, Mapping)):
            raise RowError(f"expected an object with named columns, not {type(row).__name__}")
        columns = {"prompt": row} if isinstance(row, str) else dict(row)
        limits.check_size(columns)
        if isinstance(self.rows, ArrowRows):
            return ArrowRow(columns, self.rows.features)
        return columns


class ArrowRows:
    """A `datasets.Dataset` with its media left encoded. Rows read in order come from a block, which is faster."""

    _BLOCK = 64
    _BLOCK_BYTES = 2**24  # the rows of a larger block are read one at a time

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset.with_format(None)  # a copy: the user's object keeps its features
        self.features = self.dataset.info.features
        _keep_encoded(self.features)
        self._arrow = self.dataset.with_format("arrow")
        self._block: tuple[range, dict[str, list[Any]] | None] = (range(0), None)
        self._previous = -1

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Row:
        span, columns = self._block
        in_order = index == self._previous + 1
        self._previous = index
        if in_order and index not in span:
            span = range(index, index + self._BLOCK)
            rows = slice(span.start, span.stop)
            columns = self.dataset[rows] if self._arrow[rows].nbytes <= self._BLOCK_BYTES else None
            self._block = span, columns
        if columns is None or index not in span:
            return self.dataset[index]
        return {name: values[index - span.start] for name, values in columns.items()}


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
    _PIECE = 2**20  # a longer line is indexed in pieces, so that it never has to fit in memory

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._block = (0, b"")  # its offset in the file, and its bytes
        self.offsets = array("q")  # where each row starts, and then where the file ends
        self.lines = array("q")
        self._checksum = 0
        start = end = 0  # of the current line, as far as it is read
        number = 1
        with path.open("rb") as file:
            self._stamp = _stamp(path)
            while piece := file.readline(self._PIECE):
                end += len(piece)
                self._checksum = zlib.crc32(piece, self._checksum)
                if piece.strip(_BLANK) and (not self.lines or self.lines[-1] != number):
                    self.offsets.append(start)
                    self.lines.append(number)
                if piece.endswith(b"\n"):
                    start, number = end, number + 1
        self.offsets.append(end)

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: int) -> Any:
        if not 0 <= index < len(self.lines):
            raise IndexError(index)
        try:
            return limits.parse_json(self._line(index).decode().removeprefix("\N{BYTE ORDER MARK}"))
        except UnicodeDecodeError:
            raise RowError("this is not UTF-8 text; save the file as UTF-8") from None
        except json.JSONDecodeError as error:
            raise RowError(_json_fault(error)) from None
        except ValueError as error:  # Python limits the digits of an integer
            raise RowError(str(error).partition(";")[0]) from None

    def _line(self, index: int) -> bytes:
        start, end = self.offsets[index], self.offsets[index + 1]
        if end - start > limits.MAX_ROW_BYTES:
            raise RowError(limits.TOO_LARGE)
        first, block = self._block
        try:
            if not (first <= start and end <= first + len(block)):
                with self.path.open("rb") as file:
                    file.seek(start)
                    first, block = self._block = start, file.read(max(self._BLOCK, end - start))
            # This comes after the reading, so that a change during it is seen too.
            if (stamp := _stamp(self.path)) != self._stamp:
                self._check_content()
                self._stamp, self._block = stamp, (0, b"")
                return self._line(index)
        except OSError as error:
            raise UserError(f"{self.path}: it can no longer be read: {error.strerror}") from None
        return block[start - first : end - first].partition(b"\n")[0]

    def _check_content(self) -> None:
        """The error is no RowError, so that data.drop_invalid does not take it for a bad row."""
        checksum = 0
        with self.path.open("rb") as file:
            while piece := file.read(self._PIECE):
                checksum = zlib.crc32(piece, checksum)
        if checksum != self._checksum:
            raise UserError(
                f"{self.path}: the file changed while it was in use. "
                "Put its earlier content back to resume, or start a new run in another folder."
            )


def _stamp(path: Path) -> tuple[int, ...]:
    """It changes whenever the content does, but also on `touch` or `chmod`."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def _json_fault(error: json.JSONDecodeError) -> str:
    """It quotes the place, since the parser does not name a code fence, a comment, a stray comma or a lone CR."""
    return f"not valid JSON: {error.msg} (column {error.colno}), near {error.doc[max(0, error.pos - 20) :][:40]!r}"


def read_json(path: Path) -> Table:
    """A line per row or one document, whichever the suffix claims."""
    stored = unpacked(path)
    claims_lines = format_of(path) != ".json"
    lines = JsonLines(stored)
    by_line = Table(str(path), lines, path.parent, lines.lines)
    if not _may_be_document(lines, claims_lines):
        return by_line
    try:
        document = json.loads(stored.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        if isinstance(error, UnicodeDecodeError):
            raise
        if claims_lines:
            return by_line
        if isinstance(error, json.JSONDecodeError):
            raise UserError(f"{path}, line {error.lineno}: {_json_fault(error)}") from None
        raise UserError(f"{path}: {limits.TOO_DEEP if isinstance(error, RecursionError) else error}") from None
    if isinstance(document, dict) and _is_frame(document):
        numbers = dict.fromkeys(number for column in document.values() for number in column)
        document = [{name: column.get(number) for name, column in document.items()} for number in numbers]
    if isinstance(document, dict):
        lists = [value for value in document.values() if isinstance(value, list) and value]
        wrapped = len(lists) == 1 and isinstance(lists[0][0], dict) and not {"role", "from"} & lists[0][0].keys()
        document = lists[0] if wrapped else [document]
    return Table(str(path), document if isinstance(document, list) else [document], path.parent)


def _may_be_document(lines: JsonLines, claims_lines: bool) -> bool:
    """As opposed to a row on each line."""
    if len(lines) == 0:
        return False
    with lines.path.open("rb") as file:
        file.seek(lines.offsets[0])
        is_list = file.read(1024).lstrip(_BLANK).startswith(b"[")
    if is_list or (len(lines) == 1 and not claims_lines):
        return True
    try:
        lines[0]
    except RowError as error:
        # The first line is no value by itself: a document over many lines, or a broken row.
        return str(error) not in (limits.TOO_LARGE, limits.TOO_DEEP, limits.TOO_MANY)
    return False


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
    stored = unpacked(path)
    headers = [
        (sum(map(bool, cells[1:])), -line, separator == ",", separator, cells)
        for separator in ",;\t|"
        for line, cells in _records(path, stored, separator, limit=20)
        if any(cell.strip().lower() in prompt_columns for cell in cells)
    ]
    if not headers:
        raise UserError(f"{path}: no header row names a prompt column; rename it 'prompt' or set data.columns.prompt")
    _, negated_line, _, separator, header = max(headers)  # the widest, then the earliest, then by commas
    header_line = -negated_line
    names = [cell.strip() for cell in header]
    if repeated := {name for name in names if name and names.count(name) > 1}:
        raise UserError(f"{path}, line {header_line}: the column '{repeated.pop()}' appears twice")
    width = max(index for index, name in enumerate(names) if name) + 1
    answers = [name for name in names if name.lower() in answer_columns]
    rows: list[Row | RowError] = []
    lines = []
    for line, cells in _records(path, stored, separator):
        if line > header_line and any(cell.strip() for cell in cells) and cells not in (header, ["```"]):
            lines.append(line)
            if len(cells) < width or any(cell.strip() for cell in cells[width:]):
                rows.append(RowError(f"{len(cells)} fields, but the header has {width}; check quotes and separators"))
            else:
                row = {name: cell or None for name, cell in zip(names, cells, strict=False) if name}
                rows.append(_misread(row, answers, separator) or row)
    return Table(str(path), rows, path.parent, lines)


def _misread(row: Row, answers: Sequence[str], separator: str) -> RowError | None:
    """What a spreadsheet leaves that would pass for text, and make every right answer wrong."""
    for name in answers:
        cell = row[name]
        if not cell:
            continue
        if _SHEET_ERROR.fullmatch(cell):
            return RowError(f"its {name} is the spreadsheet error {cell}")
        has_thousands = separator != ";" and _THOUSANDS.fullmatch(cell.strip())
        if separator != "," and _DECIMAL_COMMA.fullmatch(cell.strip()) and not has_thousands:
            return RowError(f"its {name}, '{cell}', may have a decimal comma; write 1200.5, 1200, or a list as '3, 5'")
    return None


def _records(path: Path, stored: Path, separator: str, limit: int | None = None) -> Iterator[tuple[int, list[str]]]:
    """Each record with the line that it starts on. Line ends inside a cell become plain newlines."""
    with stored.open(encoding="utf-8-sig") as file:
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
