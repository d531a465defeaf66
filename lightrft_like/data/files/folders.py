"""Which files a folder or a glob stands for. `datasets` resolves the patterns; we check what it leaves unchecked."""

import filecmp
import glob
import logging
import re
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import fsspec
from datasets.data_files import DEFAULT_PATTERNS_ALL, get_data_patterns, resolve_pattern, sanitize_patterns
from datasets.utils.metadata import MetadataConfigs
from huggingface_hub import DatasetCard

from lightrft_like.config import Source
from lightrft_like.data.files.compression import unpacked
from lightrft_like.data.files.names import FORMATS, format_of, uncompressed_name
from lightrft_like.data.files.splits import ALL, HELD_OUT, TRAINING, choose_split, split_words, words_of
from lightrft_like.errors import UserError, first_line

log = logging.getLogger(__name__)
_SHARD = re.compile(r"(?P<prefix>.*?)(?P<number>\d+)-of-(?P<total>\d{1,6})(?P<rest>\D.*)")
_SHOWN = 8
_WRITTEN_BY_A_RUN = ("metrics.jsonl", "trajectories", "checkpoints", "eval", "model", "model-ema", "adapter")

# The files to read and, if their names tell no splits apart, the value that their `split` column must have.
Found = tuple[list[Path], str | None]


def files_of_folder(folder: Path, source: Source, role: str) -> Found:
    config = _card_config(folder, source.subset, role)
    if config is None and source.subset:
        folder = _subset_folder(folder, source.subset, role)
    elif config and config.get("data_dir"):
        folder = folder / config["data_dir"]
    if config and config.get("data_files"):
        patterns = sanitize_patterns(config["data_files"])
        splits = list(patterns) if source.split == ALL else [choose_split(patterns, role, source.split, str(folder))]
        listed = [pattern for split in splits for pattern in patterns[split]]
        files, column = _listed_files(folder, listed, role), None
    else:
        files, column = _choose_files(folder, _data_files(folder, "**", role), source.split, role)
    _check_shards(files, role, expected=lambda path: True)
    return _logged(folder, _without_copies(files, role), role), column


def files_of_glob(path: Path, source: Source, role: str) -> Found:
    """All that it matches, unless the source names a split."""
    first = next(index for index, part in enumerate(path.parts) if glob.has_magic(part))
    folder, pattern = Path(*path.parts[:first]), Path(*path.parts[first:]).as_posix()
    files, column = _data_files(folder, pattern, role), None
    if source.split:
        files, column = _choose_files(folder, files, source.split, role)
    elif not split_words(pattern):
        _refuse_other_split(folder, files, files, role)
    _check_shards(files, role, expected=lambda shard: shard.match(path.name))
    return _logged(folder, _without_copies(files, role), role), column


def _card_config(folder: Path, subset: str | None, role: str) -> dict[str, Any] | None:
    """The subset's entry under `configs` in the folder's README.md, if it has such a list."""
    readme = folder / "README.md"
    try:
        if not (readme.is_file() and b"configs" in readme.read_bytes()):
            return None
        configs = MetadataConfigs.from_dataset_card_data(DatasetCard.load(readme).data)
        name = subset or configs.get_default_config_name()
    except Exception as error:  # the YAML parser, the hub client and `datasets` share no base class
        raise UserError(f"data.{role}: cannot read the configs in '{readme}': {first_line(error)}") from error
    if configs and name not in configs:
        raise UserError(
            f"data.{role}: '{folder}' has the subsets {sorted(configs)}; name one as {{path: ..., subset: ...}}"
        )
    return configs.get(name)


def _subset_folder(folder: Path, subset: str, role: str) -> Path:
    for candidate in (folder / subset, folder / "data" / subset):
        if candidate.is_dir():
            return candidate
    raise UserError(f"data.{role}: '{folder}' has no subset '{subset}', either in its README.md or as a sub-folder")


def _listed_files(folder: Path, patterns: Sequence[str], role: str) -> list[Path]:
    for pattern in patterns:
        if "://" in pattern or "::" in pattern:
            raise UserError(f"data.{role}: the README.md of '{folder}' names remote files; download them first")
    return sorted({file for pattern in patterns for file in _data_files(folder, pattern, role)})


def _data_files(folder: Path, pattern: str, role: str) -> list[Path]:
    """The matches in a format that we read. Like `datasets`, it skips hidden files and folders."""
    root = folder.resolve()
    matches = _whole_folder(root) if pattern == "**" else _matches(root, pattern)
    files, unreadable = [], []
    for path in matches:
        shown = folder / path.relative_to(root) if path.is_relative_to(root) else path
        if format_of(path):
            files.append(shown)
        elif any(suffix.lower() in FORMATS for suffix in path.suffixes):
            unreadable.append(shown)
    if unreadable:
        log.warning("data.%s: leaving out files of an unknown format: %s.", role, _names(folder, unreadable))
    if not files:
        where = folder if pattern == "**" else folder / pattern
        raise UserError(f"data.{role}: '{where}' holds no {', '.join(FORMATS)} file")
    return sorted(files)


def _whole_folder(root: Path) -> list[Path]:
    files = _matches(root, "**")
    if (root / "data").is_symlink():  # `**` enters no linked folder, and this one often leads to a larger disk
        files += _matches(root, "data/**")
    # A run may write into the folder that holds its data, and its metrics are JSONL too.
    runs = [path.parent for path in files if path.name == "metrics.jsonl" and path.with_name("config.yaml").exists()]
    models = [path.parent for path in files if path.name == "tokenizer_config.json"]  # such as an export
    written = [folder for folder in runs + models if folder != root]
    if root in runs:
        written += [root / name for name in _WRITTEN_BY_A_RUN]
    return [path for path in files if not any(map(path.is_relative_to, written))]


def _matches(root: Path, pattern: str) -> list[Path]:
    try:
        return [Path(name) for name in resolve_pattern(pattern, glob.escape(str(root)))]
    except FileNotFoundError:
        return []


def _choose_files(folder: Path, files: list[Path], wanted: str | None, role: str) -> Found:
    if wanted == ALL:
        return files, None
    names = {file: _relative(folder, file) for file in files}
    splits = _splits_by_datasets(names)
    # Spellings that `datasets` does not know, such as testmini.jsonl, must not pass for training data.
    unplaced = set(files).difference(*splits.values())
    others = defaultdict(list)
    for file in sorted(unplaced):
        if words := split_words(names[file]):
            others["train" if words[-1] in TRAINING else words[-1]].append(file)
    splits = others | splits
    if wanted and wanted not in splits:
        whole_word = re.compile(rf"(?<![a-z]){re.escape(words_of(wanted))}(?![a-z])")
        if named := [file for file in files if whole_word.search(words_of(names[file]))]:
            splits[wanted] = named
    if not splits:
        return files, wanted
    chosen = splits[choose_split(splits, role, wanted, str(folder))]
    if not wanted:
        _refuse_other_split(folder, chosen, files, role)
    if left_out := sorted(set(files).difference(*splits.values())):
        log.warning("data.%s: leaving out files that belong to no split: %s.", role, _names(folder, left_out))
    return chosen, None


def _splits_by_datasets(names: dict[Path, str]) -> dict[str, list[Path]]:
    """The files of each split, as `datasets` tells them from their names. It is empty if the names tell none.

    `datasets` is shown empty stand-ins for the data files. In the real folder it would walk all media dozens of times,
    and take `images/train/` for the training split.
    """
    memory, root = fsspec.filesystem("memory"), f"/{uuid.uuid4().hex}"
    stand_ins = defaultdict(list)
    for file, name in names.items():
        stand_ins[f"{root}/{words_of(name)}"].append(file)
    memory.pipe(dict.fromkeys(stand_ins, b""))
    try:
        patterns = get_data_patterns(f"memory://{root}")
        if patterns == DEFAULT_PATTERNS_ALL:
            return {}
        splits = {}
        for split, globs in patterns.items():
            matches = {match for pattern in globs for match in memory.glob(f"{root}/{pattern}")}
            splits[str(split)] = sorted(file for match in matches for file in stand_ins[match])
        return splits
    except (ValueError, FileNotFoundError):  # it refuses a split's name in data/my-set-00000-of-00001.parquet
        return {}
    finally:
        memory.rm(root, recursive=True)


def _refuse_other_split(folder: Path, chosen: Sequence[Path], files: Sequence[Path], role: str) -> None:
    """`datasets` puts test_from_train.jsonl into both splits, and trains on train/test.jsonl."""
    other, kind = (TRAINING, "training") if role == "eval" else (HELD_OUT, "held-out")
    words = {file: split_words(_relative(folder, file)) for file in files}
    # A word that all files have, as in eval_tasks_train.jsonl and eval_tasks_test.jsonl, tells nothing.
    common = set.intersection(*map(set, words.values()))
    strays = []
    for file in chosen:
        telling = set(words[file][-1:])
        if role != "eval":
            telling |= set(words[file]) - common
        if telling.intersection(other):
            strays.append(file)
    if strays:
        raise UserError(
            f"data.{role}: by their names, these files in '{folder}' are {kind} data: {_names(folder, strays)}. "
            f"Name the files to use, or a split, as {{path: ..., split: ...}}; the split '{ALL}' takes every file."
        )


def _check_shards(files: Sequence[Path], role: str, expected: Callable[[Path], bool]) -> None:
    """`datasets` reads whichever shards are there. `expected` says whether a missing one would have been taken."""
    series = defaultdict(list)
    for file in files:
        if shard := _SHARD.fullmatch(file.name):
            series[file.parent, shard["prefix"]].append(shard)
    for (parent, prefix), shards in series.items():
        first, total = shards[0], int(shards[0]["total"])
        if other := next((shard for shard in shards if int(shard["total"]) != total), None):
            raise UserError(f"data.{role}: '{parent}' has shards of two different sets, {first[0]} and {other[0]}")
        numbers = {int(shard["number"]) for shard in shards}
        start = 1 if total in numbers else 0  # some tools count from 1
        for number in range(start, start + total):
            path = parent / f"{prefix}{number:0{len(first['number'])}}-of-{first['total']}{first['rest']}"
            if number not in numbers and expected(path):
                raise UserError(f"data.{role}: shard '{path}' is missing; to use only some shards, list their files")


def _without_copies(files: Sequence[Path], role: str) -> list[Path]:
    """The same rows must not come twice, as they would after `gunzip --keep` or a conversion to Parquet."""
    kept = []
    by_stem: dict[Path, Path] = {}
    for file in files:
        twin = by_stem.setdefault(uncompressed_name(file).with_suffix(""), file)
        if format_of(twin) != format_of(file):
            raise UserError(
                f"data.{role}: '{twin}' and '{file}' may hold the same rows in two formats; name one, or list both"
            )
        if twin == file or not filecmp.cmp(unpacked(twin), unpacked(file), shallow=False):
            kept.append(file)
    return kept


def _logged(folder: Path, files: list[Path], role: str) -> list[Path]:
    log.info("data.%s: reading %s.", role, _names(folder, files))
    return files


def _relative(folder: Path, file: Path) -> str:
    return (file.relative_to(folder) if file.is_relative_to(folder) else file).as_posix()


def _names(folder: Path, files: Iterable[Path]) -> str:
    names = [_relative(folder, file) for file in files]
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more
