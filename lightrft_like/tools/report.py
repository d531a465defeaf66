"""`lightrft-like report`: the page of a run, or one that compares several."""

import os
from collections.abc import Sequence
from pathlib import Path

import yaml

from lightrft_like.errors import UserError, first_line
from lightrft_like.runs.report.page import MOST_RUNS, SIGNATURE, Run, write_report


def report(runs: Sequence[Path], output: Path | None) -> Path:
    """Returns the file. By default that is a single run's own report.html, or comparison.html for several."""
    folders = list(dict.fromkeys(Path(run).expanduser().resolve() for run in runs))
    if not 0 < len(folders) <= MOST_RUNS:
        raise UserError(f"report: give 1 to {MOST_RUNS} runs, not {len(folders)}")
    parent = os.path.commonpath([folder.parent for folder in folders])
    loaded = [_load(folder, str(folder.relative_to(parent))) for folder in folders]
    default = Path(runs[0], "report.html") if len(folders) == 1 else Path("comparison.html")
    path = Path(output or default).expanduser()
    try:
        is_own_report = path.resolve() == folders[0] / "report.html"
        if path.exists() and not is_own_report and not _is_report(path):
            raise UserError(f"--output: '{path}' exists and is not a report; name another file")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_report(loaded, path)
    except OSError as error:
        raise UserError(f"--output: cannot write '{path}': {error.strerror}") from None
    return path


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return SIGNATURE.encode() in file.read(1000)


def _load(folder: Path, name: str) -> Run:
    if not (folder / "metrics.jsonl").is_file():
        inner = min(folder.glob("*/metrics.jsonl"), default=None)
        hint = f"; name the runs in it, such as '{inner.parent}'" if inner else ""
        raise UserError(f"report: '{folder}' is not a run's folder, since it has no metrics.jsonl{hint}")
    try:
        return Run(folder, name)
    except (OSError, yaml.YAMLError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(
            f"report: cannot read config.yaml and metrics.jsonl in '{folder}': {first_line(error)}"
        ) from None
