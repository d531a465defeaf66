"""`lightrft-like export`: any checkpoint as a transformers folder."""

from pathlib import Path

from lightrft_like.config import load_config
from lightrft_like.errors import UserError
from lightrft_like.runs.checkpoints import list_checkpoints, read_state
from lightrft_like.runs.export import export_checkpoint
from lightrft_like.runs.progress import messages_shown


def export(source: Path, target: Path, best: bool, ema: bool, merge: bool, base: str | None) -> None:
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"'{target}' is not empty; export to a new folder")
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
    saved = (
        [source]
        if (source / "state.json").exists()
        else list_checkpoints(source / "checkpoints") or list_checkpoints(source)
    )
    if not saved:
        raise UserError(f"'{source}' is neither a checkpoint nor a run's folder with one")
    if not best:
        return saved[-1]
    record = read_state(saved[-1])["best"]
    if record is None:
        raise UserError(f"--best: '{source}' has no best checkpoint, which needs data.eval and run.keep_best")
    return saved[-1].with_name(f"step-{record['step']:06d}")
