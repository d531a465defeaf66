"""A run's folder where a model is expected. It stands for the run's result."""

import os
from pathlib import Path

from lightrft_like.errors import UserError

BASE_MODEL = "base-model"  # in a run's folder: the copy of a model that was passed from Python
GIVEN_KEYS_COMMENT = "# All are defaults but: "  # in a run's config.yaml, before the keys that its user set


def run_of(path: str | os.PathLike[str]) -> Path | None:
    """The run whose folder, result or config.yaml this is."""
    given = Path(path).expanduser()
    is_result = (given / "config.json").is_file() and given.name != BASE_MODEL
    run = Path(os.path.normpath(given / "..")) if is_result or given.name == "config.yaml" else given
    is_run = (run / "config.yaml").is_file() and (run / "metrics.jsonl").is_file()
    return run if is_run else None


def model_folder(path: str, key: str) -> str:
    """The model/ of a run's folder. Any other path, or a hub id, stays as it is. `key` is the setting that has it."""
    folder = Path(path).expanduser()
    if run_of(folder) != folder:
        return path
    if not (folder / "model").is_dir():
        raise UserError(f"{key}: the run '{path}' has no result yet; `lightrft-like export` gives its checkpoint")
    return str(folder / "model")


def refuse_own_result(path: str, key: str, output_dir: str) -> None:
    """A run replaces its results, so it could never resume if it depended on one of them."""
    folder = Path(output_dir).expanduser().resolve()
    is_own = Path(path).expanduser().resolve() in (folder, folder / "model", folder / "model-ema")
    if is_own and run_of(folder) == folder:
        raise UserError(
            f"{key}: '{path}' is this run's own result, which the run would overwrite; "
            "give another run.output_dir to train on from it"
        )
