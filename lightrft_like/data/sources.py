"""From what the user names (a file, a folder, a hub id, an object) to tables."""

import glob
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightrft_like.config import Source
from lightrft_like.data.names import SUFFIXES, check_name
from lightrft_like.data.tables import ArrowRows, Table, read_csv, read_json
from lightrft_like.errors import UserError, first_line

log = logging.getLogger(__name__)
SPLITS = {
    "train": ("train",),
    "mixed": ("train",),
    "eval": ("validation", "valid", "val", "dev", "eval", "test", "testmini"),
}


def open_source(
    source: Source, role: str, prompt_columns: Collection[str], answer_columns: Collection[str] = ()
) -> tuple[list[Table], str | None]:
    """The source's tables, and the value that their `split` column must have, if any."""
    check_name(source, role)
    path = Path(source.path).expanduser()
    if path.is_file():
        return [_read_file(path, prompt_columns, answer_columns)], source.split
    if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        saved = _datasets().load_from_disk(str(path))
        return [open_object(saved, role, str(path), source.split, path)], None if isinstance(
            saved, Mapping
        ) else source.split
    if path.is_dir():
        files, split = _files_in(path, role, source.split)
        log.info(
            "data.%s: reading %s.", role, ", ".join([file.name for file in files[:8]] + ["..."] * (len(files) > 8))
        )
        return [_read_file(file, prompt_columns, answer_columns) for file in files], split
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
        rows = rows[_choose_split(list(rows), role, split, name)]
    if hasattr(rows, "with_format") and hasattr(rows, "__len__"):
        rows = rows if rows.format["type"] == "custom" else ArrowRows(rows)  # a transform must run
    elif hasattr(rows, "to_dict"):
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    elif not (hasattr(rows, "__len__") and hasattr(rows, "__getitem__")):
        raise UserError(f"{name}: {type(rows).__name__} has no length; shuffling and resuming need a list or Dataset")
    return Table(name, rows, base or Path.cwd())


def _is_columns(mapping: Mapping[str, Any]) -> bool:
    """As opposed to splits."""
    lengths = {len(value) if isinstance(value, list) else None for value in mapping.values()}
    return len(lengths) == 1 and None not in lengths and not mapping.keys() & {*SPLITS["train"], *SPLITS["eval"]}


def _datasets() -> Any:
    import datasets  # takes a second, which JSON and CSV need not pay

    datasets.disable_progress_bars()
    return datasets


def _choose_split(available: Sequence[str], role: str, wanted: str | None, name: str) -> str:
    for split in [wanted] if wanted else SPLITS[role]:
        if split in available:
            return split
    raise UserError(f"data.{role}: '{name}' has the splits {sorted(available)}; name one as {{path: ..., split: ...}}")


def _files_in(folder: Path, role: str, split: str | None) -> tuple[list[Path], str | None]:
    """The files to read and, if their names tell no splits apart, the split that is still to be picked."""
    for pattern in ("*", "data/*", "**/*"):
        if files := sorted(f for f in folder.glob(pattern) if f.suffix.lower() in SUFFIXES and f.name[0] != "."):
            break
    else:
        raise UserError(f"data.{role}: '{folder}' holds no {', '.join(SUFFIXES)} file")
    known = {*SPLITS["train"], *SPLITS["eval"], split}
    words = {file: set(re.split(r"[^a-z0-9]+", str(file.relative_to(folder)).lower())) & known for file in files}
    available = [word for word in set().union(*words.values()) if word]
    if not available:
        return files, split
    chosen = _choose_split(available, role, split, str(folder))
    return [file for file in files if chosen in words[file]], None


def _read_file(path: Path, prompt_columns: Collection[str], answer_columns: Collection[str]) -> Table:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UserError(f"{path}: unknown format; expected one of {', '.join(SUFFIXES)}")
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

    streaming = pyarrow.dataset.ParquetFragmentScanOptions(pre_buffer=False)  # or it keeps all that it has read
    try:
        name = glob.escape(str(path.resolve()))
        dataset = _datasets().Dataset.from_parquet(name, batch_size=256, fragment_scan_options=streaming)
    except Exception as error:  # pyarrow's errors arrive wrapped in several classes
        raise UserError(f"{path}: not a readable parquet file: {first_line(error.__cause__ or error)}") from error
    pyarrow.default_memory_pool().release_unused()
    return Table(str(path), ArrowRows(dataset), path.parent)
