"""From what the user names (a file, a folder, a hub id, an object) to tables."""

import glob
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from lightrft_like.config import Source
from lightrft_like.data.files import rules_1
from lightrft_like.data.files.compression import unpacked
from lightrft_like.data.files.limits import check_expansion
from lightrft_like.data.files.names import COMPRESSIONS, FORMATS, check_name, format_of, is_glob
from lightrft_like.data.files.splits import ALL, HELD_OUT, TRAINING, choose_split
from lightrft_like.data.files.tables import ArrowRows, Table, read_csv, read_json
from lightrft_like.errors import UserError, first_line


def open_source(
    source: Source,
    role: str,
    prompt_columns: Collection[str],
    answer_columns: Collection[str] = (),
    reading_rules: int = 2,
) -> tuple[list[Table], str | None]:
    """The source's tables, and the value that their `split` column must have, if any."""
    check_name(source, role)
    path = Path(source.path).expanduser()
    column = None if source.split == ALL else source.split
    if path.is_file():
        return [_read_file(path, prompt_columns, answer_columns)], column
    if _is_saved(path):
        if source.subset:
            raise UserError(f"data.{role}: subset has no effect on '{path}', which `save_to_disk` wrote")
        saved = _datasets().load_from_disk(str(path))
        if not isinstance(saved, Mapping):
            return [open_object(saved, role, str(path), base=path)], column
        splits = list(saved) if source.split == ALL else [source.split]
        return [open_object(saved, role, str(path), split, path) for split in splits], None
    if path.is_dir() and reading_rules == 1:
        files, column = rules_1.files_of_folder(path, role, source.split)
        return [_read_file(file, prompt_columns, answer_columns) for file in files], column
    if path.is_dir() or is_glob(path):
        from lightrft_like.data.files.folders import files_of_folder, files_of_glob  # it imports `datasets`

        files, column = files_of_folder(path, source, role) if path.is_dir() else files_of_glob(path, source, role)
        return [_read_file(file, prompt_columns, answer_columns) for file in files], column
    try:
        loaded = _datasets().load_dataset(source.path, source.subset, split=source.split)
    except Exception as error:  # the hub client, the builders and pyarrow share no base class
        message = f"data.{role}: '{source.path}' is no file or folder, and loading it from the hub failed"
        hint = " (give it as {path: ..., subset: ...})" if "Config name" in str(error) else ""
        raise UserError(f"{message}: {first_line(error)}{hint}") from error
    return [open_object(loaded, role, source.path)], None


def open_object(rows: Any, role: str, name: str, split: str | None = None, base: Path | None = None) -> Table:
    if isinstance(rows, Mapping) and _is_columns(rows):
        rows = [dict(zip(rows, cells, strict=True)) for cells in zip(*rows.values(), strict=True)]
    if isinstance(rows, Mapping):
        rows = rows[choose_split(list(rows), role, split, name)]
    if hasattr(rows, "with_format") and hasattr(rows, "__len__"):
        rows = rows if rows.format["type"] == "custom" else ArrowRows(rows)  # a transform must run
    elif hasattr(rows, "to_dict"):
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    elif not (hasattr(rows, "__len__") and hasattr(rows, "__getitem__")):
        raise UserError(f"{name}: {type(rows).__name__} has no length; shuffling and resuming need a list or Dataset")
    return Table(name, rows, base or Path.cwd())


def _is_saved(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it."""
    return (folder / "dataset_dict.json").exists() or (folder / "state.json").exists()


def _is_columns(mapping: Mapping[str, Any]) -> bool:
    """As opposed to splits."""
    lengths = {len(value) if isinstance(value, list) else None for value in mapping.values()}
    return len(lengths) == 1 and None not in lengths and not mapping.keys() & {*TRAINING, *HELD_OUT}


def _datasets() -> Any:
    import datasets  # takes a second, which JSON and CSV need not pay

    datasets.disable_progress_bars()
    return datasets


def _read_file(path: Path, prompt_columns: Collection[str], answer_columns: Collection[str]) -> Table:
    suffix = format_of(path)
    if suffix is None:
        raise UserError(
            f"{path}: unknown format; expected one of {', '.join(FORMATS)}, "
            f"which may be followed by {', '.join(COMPRESSIONS)}"
        )
    try:
        if suffix == ".parquet":
            return _read_parquet(path)
        return read_csv(path, prompt_columns, answer_columns) if suffix in (".csv", ".tsv") else read_json(path)
    except UnicodeDecodeError:
        raise UserError(f"{path}: this is not UTF-8 text; save the file as UTF-8") from None
    except OSError as error:
        raise UserError(f"{path}: {error.strerror or error}") from None


def _read_parquet(path: Path) -> Table:
    """Through a memory-mapped copy in the `datasets` cache, because parquet cannot be read a row at a time."""
    import pyarrow.dataset
    import pyarrow.parquet

    stored = unpacked(path)
    streaming = pyarrow.dataset.ParquetFragmentScanOptions(pre_buffer=False)  # or it keeps all that it has read
    try:
        footer = pyarrow.parquet.read_metadata(stored)
        expanded = sum(footer.row_group(index).total_byte_size for index in range(footer.num_row_groups))
        check_expansion(path, path.stat().st_size, expanded)
        name = glob.escape(str(stored.resolve()))
        dataset = _datasets().Dataset.from_parquet(name, batch_size=256, fragment_scan_options=streaming)
    except UserError:
        raise
    except Exception as error:  # pyarrow's errors arrive wrapped in several classes
        raise UserError(f"{path}: not a readable parquet file: {first_line(error.__cause__ or error)}") from error
    pyarrow.default_memory_pool().release_unused()
    return Table(str(path), ArrowRows(dataset), path.parent)
