"""Which settings may change when a run resumes."""

import re

from lightrft_like.config.root import Config

# These leave the mathematics alone, so they may change when a run resumes.
_RESUMABLE = (
    "strategy.", "rollout.engine", "rollout.tensor_parallel", "rollout.memory_fraction", "rollout.cache_gb",
    "rollout.max_logprob_gap", "model.attention", "model.gradient_checkpointing", "algorithm.max_refills",
    "ilql.guidance", "run.output_dir", "run.max_steps", "run.save_every", "run.keep_checkpoints", "run.keep_best",
    "run.eval_every", "run.save_trajectories", "run.trackers", "data.drop_invalid",
)  # fmt: skip
_RESUMABLE_IN_REWARDS = re.compile(r"rewards\.\d+\.(url|timeout_seconds|retries|concurrency|batch_size|engine)")


def conflicts(config: Config, earlier: Config) -> list[str]:
    """The differences that rule out resuming a run that began with `earlier`."""
    return [
        f"{key}: was {old!r}, is now {new!r}"
        for key, (old, new) in config.differences(earlier).items()
        if not (key.startswith(_RESUMABLE) or _RESUMABLE_IN_REWARDS.fullmatch(key))
    ]
