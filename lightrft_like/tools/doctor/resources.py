"""Whether a job fits: its ranks, memory, disk and folder. Each check prints its figures and returns its warnings."""

import shutil
from pathlib import Path

from lightrft_like.config import Config, StrategyConfig
from lightrft_like.config.commands import TrainerConfig
from lightrft_like.config.run_folders import run_of
from lightrft_like.errors import UserError
from lightrft_like.models.loading import empty_model
from lightrft_like.runs.disk import disk_use
from lightrft_like.runs.folder import RunFolder
from lightrft_like.strategies.placement import memory_of
from lightrft_like.tools.doctor.machine import installed_version
from lightrft_like.tools.doctor.output import GB, print_fact, print_title
from lightrft_like.trainers.job import Job
from lightrft_like.trainers.setup import footprint_of


def check_parallelism(config: Config, ranks: int) -> list[str]:
    group_sizes = {
        "strategy.sequence_parallel": config.strategy.sequence_parallel,
        "strategy.shard_ranks": config.strategy.shard_ranks or 1,
        "rollout.tensor_parallel": config.rollout.tensor_parallel,
    }
    warnings = []
    for key, size in group_sizes.items():
        if ranks % size:
            warnings.append(f"{key}: {size} does not divide {ranks} rank(s); see --ranks.")
    if config.strategy.name == "deepspeed" and not installed_version("deepspeed"):
        warnings.append("strategy.name: deepspeed is not installed here.")
    return warnings


def check_folder(config: TrainerConfig) -> list[str]:
    folder = Path(config.run.output_dir).expanduser()
    if run_of(folder) == folder:
        print_title(f"'{folder}' holds a run, which the job would resume.")
    try:
        RunFolder(folder).check(config)
    except UserError as error:
        return [str(error)]
    return []


def check_memory(job: Job, settings: StrategyConfig, ranks: int) -> list[str]:
    """`settings` are the user's, since `job` was made for a single rank."""
    footprint = footprint_of(job.config, job.pretrained)
    print_title(f"Memory on each of {ranks} rank(s), before activations and the KV cache")
    print_fact("parameters", f"{footprint.trained / 1e6:,.1f}M trained, {footprint.frozen / 1e6:,.1f}M frozen")
    allowed = {"auto": ["ddp", "fsdp"], "deepspeed": [f"zero{settings.zero_stage}"]}.get(settings.name, [settings.name])
    needs = {}
    for name in ("ddp", "fsdp", "zero1", "zero2", "zero3"):
        shards = settings.shard_ranks if name == "fsdp" and settings.shard_ranks else ranks
        needs[name] = footprint.bytes_per_rank(name, shards, job.strategy.dtype.itemsize)
        note = f"  (strategy.name {settings.name})" if name in allowed else ""
        print_fact(name, f"{needs[name] / GB:.2f} GB{note}")

    _, available = memory_of(job.world.device)
    if job.world.device.type != "cuda":  # the ranks share the host's memory
        available //= ranks
    print_fact("available", f"{available / GB:.2f} GB here")
    # The estimate knows neither offloading nor 4-bit weights.
    estimate_holds = settings.offload == "none" and not job.config.model.load_in_4bit
    if estimate_holds and min(needs[name] for name in allowed) > available:
        return ["The models do not fit here; use more ranks, strategy.offload or model.lora_rank."]
    return []


def check_disk(job: Job, steps: int, mean_prompt_tokens: float) -> list[str]:
    config = job.config
    parameters = empty_model(config.model, job.pretrained).num_parameters()
    use = disk_use(config, config.command, footprint_of(config, job.pretrained), parameters, steps, mean_prompt_tokens)
    print_title(f"Disk, for {steps:,} step(s)")
    print_fact("checkpoints", f"{use.checkpoints / GB:.2f} GB at their peak")
    print_fact("result", f"{use.export / GB:.2f} GB")
    if use.trajectories:
        print_fact("trajectories", f"{use.trajectories / GB:.2f} GB, if every response reaches the limit")
    folder = Path(config.run.output_dir).expanduser().absolute()
    nearest_existing = next(path for path in (folder, *folder.parents) if path.exists())
    free = shutil.disk_usage(nearest_existing).free
    print_fact("in all", f"{use.total / GB:.2f} GB, and {free / GB:.0f} GB are free here")
    if use.total > free:
        return ["The run may fill the disk; see run.keep_checkpoints and run.save_trajectories_every."]
    return []
