"""Whether a job may resume from a checkpoint: it must have the same command, data and base model.

Its settings are compared earlier, by config/resuming.py. `Checkpointing` does the loading.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightrft_like.errors import UserError
from lightrft_like.runs.model_fingerprints import refuse_other_model
from lightrft_like.trainers.fingerprints import Fingerprints
from lightrft_like.trainers.job import Job

log = logging.getLogger(__name__)


def check_can_resume(
    job: Job, fingerprints: Fingerprints, checkpoint: Path, stored: Mapping[str, Any], last_step: int
) -> None:
    """`stored` is the checkpoint's state.json. All ranks call this together."""
    if stored["command"] != job.config.command:
        raise UserError(f"run.output_dir: it holds a run of `{stored['command']}`; use a new folder")
    for role in fingerprints.data:
        has_same_rows = fingerprints.has_same_rows(role, stored)
        if has_same_rows is None:
            log.warning(
                "data.%s: its files or rows are now read differently than by the release that wrote %s, "
                "so there is no telling whether they have changed.",
                role,
                checkpoint,
            )
        elif not has_same_rows:
            raise UserError(f"data.{role}: its rows have changed since {checkpoint}; use a new folder")
    remedy = "restore the original, or use a new folder"
    job.world.on_main(lambda: refuse_other_model(fingerprints.model, job.pretrained, checkpoint, remedy))
    if stored["step"] > last_step:
        raise UserError(f"run.max_steps: {checkpoint} is already past step {last_step}")
    check_optimizer_layout(job, stored)


def check_optimizer_layout(job: Job, stored: Mapping[str, Any]) -> None:
    """8-bit moments are stored as each rank holds them, so they cannot be divided anew."""
    if job.config.optim.optimizer != "adamw" and stored["layout"] != job.strategy.layout:
        raise UserError(f"strategy: 8-bit optimizer state resumes only as it was saved: {stored['layout']}")
