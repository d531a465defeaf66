"""`lightrft-like export`: any checkpoint as a transformers folder."""

from pathlib import Path

from lightrft_like.config import load_config
from lightrft_like.distributed import World
from lightrft_like.errors import UserError
from lightrft_like.runs.checkpoints import latest_whole
from lightrft_like.runs.export import export_checkpoint
from lightrft_like.runs.progress import messages_shown
from lightrft_like.runs.state import checkpoint_files, checkpoint_path, list_checkpoints, read_state


def export(source: Path, target: Path, best: bool, ema: bool, merge: bool, base: str | None) -> None:
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"'{target}' is not empty; export to a new folder")
    with messages_shown(True):
        checkpoint = _find(source, best)
    state = read_state(checkpoint)
    config = load_config(state["config"], {"model.path": base} if base else {})
    if ema and config.optim.ema_decay is None:
        raise UserError(f"--ema: {checkpoint} was trained without optim.ema_decay")
    if not merge and not config.model.uses_lora:
        raise UserError(f"--no-merge: {checkpoint} was trained without LoRA, so it has no adapter")
    if not merge and state["command"] in ("reward", "ilql"):
        raise UserError(f"--no-merge: the adapter of a `{state['command']}` run is of no use without its heads")
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with messages_shown(True):
        export_checkpoint(
            checkpoint,
            config,
            state["command"],
            "ema" if ema else "actor",
            *((target, None) if merge else (None, target)),
        )


def _find(source: Path, best: bool) -> Path:
    """A checkpoint that is not damaged. Only in place of a run's latest may an earlier one serve."""
    saved = list_checkpoints(source / "checkpoints") or list_checkpoints(source)
    if not saved and checkpoint_files(source):
        saved = [source]
    if not saved:
        raise UserError(f"'{source}' is neither a checkpoint nor a run's folder with one")
    if not best:
        return latest_whole(saved, World())
    record = read_state(saved[-1])["best"]
    if record is None:
        raise UserError(f"--best: '{source}' has no best checkpoint, which needs data.eval and run.keep_best")
    checkpoint = checkpoint_path(saved[-1].parent, record["step"])
    if not checkpoint_files(checkpoint):
        raise UserError(f"--best: the best checkpoint was {checkpoint}, which is no longer there")
    return latest_whole([checkpoint], World())
