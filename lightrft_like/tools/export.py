"""`lightrft-like export`: any checkpoint as a transformers folder."""

import logging
from pathlib import Path

import torch

from lightrft_like.config import load_config
from lightrft_like.config.commands import for_command
from lightrft_like.distributed import World
from lightrft_like.errors import UserError
from lightrft_like.runs import hub
from lightrft_like.runs.checkpoints import latest_whole
from lightrft_like.runs.export import export_checkpoint
from lightrft_like.runs.progress import messages_shown
from lightrft_like.runs.state import checkpoint_files, checkpoint_path, find_checkpoints, read_state

log = logging.getLogger(__name__)
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def export(
    source: Path,
    target: Path,
    best: bool,
    ema: bool,
    merge: bool,
    base: str | None,
    dtype: str = "fp32",
    push_to_hub: str | None = None,
) -> None:
    """`source` is a checkpoint or a run's folder. The other arguments are the command's flags."""
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"'{target}' is not empty; export to a new folder")
    if push_to_hub is not None:
        hub.check_repo_id(push_to_hub)
    with messages_shown(True):
        checkpoint = _choose_checkpoint(source, best)
        state = read_state(checkpoint)
        config = for_command(load_config(state["config"], {"model.path": base} if base else {}), state["command"])
        if ema and config.optim.ema_decay is None:
            raise UserError(f"--ema: {checkpoint} was trained without optim.ema_decay")
        if not merge and not config.model.uses_lora:
            raise UserError(f"--no-merge: {checkpoint} was trained without LoRA, so it has no adapter")
        if not merge and not config.exports_adapter:
            raise UserError(f"--no-merge: the adapter of a `{config.command}` run is of no use without its heads")

        target = target.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        export_checkpoint(
            checkpoint,
            config,
            part="ema" if ema else "actor",
            model_dir=target if merge else None,
            adapter_dir=None if merge else target,
            dtype=_DTYPES[dtype],
        )
        log.info("Exported %s to %s.", checkpoint, target)
        if push_to_hub is not None:
            log.info("Uploaded it to %s.", hub.push_folder(target, push_to_hub))


def _choose_checkpoint(source: Path, best: bool) -> Path:
    """A checkpoint that is not damaged. Only in place of a run's latest may an earlier one serve."""
    saved = find_checkpoints(source)
    if not best:
        return latest_whole(saved, World())
    record = read_state(saved[-1])["best"]
    if record is None:
        raise UserError(f"--best: '{source}' has no best checkpoint, which needs data.eval and run.keep_best")
    checkpoint = checkpoint_path(saved[-1].parent, record["step"])
    if not checkpoint_files(checkpoint):
        raise UserError(f"--best: the best checkpoint was {checkpoint}, which is no longer there")
    return latest_whole([checkpoint], World())
