"""lightrft_like's side of a workload, with its default settings."""

import json
from pathlib import Path
from typing import Any

import torch
from workloads import LEARNING_RATE, Row, Workload, noise

import lightrft_like


def settings(work: Workload, folder: str) -> dict[str, Any]:
    precision = "bf16" if torch.cuda.is_available() else "fp32"
    model = {"path": work.model, "processor_kwargs": work.processor_kwargs or {}, "lora_rank": work.lora_rank}
    config = {
        "model": model | {"precision": precision},
        "data": {"shuffle": False} | ({} if work.online else {"rows_per_step": work.prompts}),
        "optim": {"learning_rate": LEARNING_RATE},
        "run": {"output_dir": f"{folder}/run", "max_steps": work.steps},
    }
    rollout = {"prompts_per_step": work.prompts, "group_size": work.group, "max_new_tokens": work.new_tokens}
    online = {"algorithm": {"name": work.trainer, "kl_coef": work.kl_coef}, "rollout": rollout}
    return config | online if work.online else config


def run(work: Workload, rows: list[Row], folder: str, config: Any = None) -> list[dict[str, Any]]:
    """Each step's metrics; online, with the `lengths` of its samples."""
    config = config or settings(work, folder)
    if not work.online:
        return getattr(lightrft_like, work.trainer)(config, rows).metrics
    reward = {"name": "model", "path": f"{folder}/scorer"} if work.trainer == "ppo" else noise
    metrics = lightrft_like.train(config, [reward], rows).metrics
    return [record | {"lengths": own} for record, own in zip(metrics, lengths_of(f"{folder}/run"), strict=True)]


def lengths_of(run: str) -> list[list[list[int]]]:
    """Per step and group: the prompt's length, and then those of its responses."""
    steps = []
    for path in sorted(Path(run, "trajectories").glob("*.jsonl")):
        groups: dict[int, list[int]] = {}
        for sample in map(json.loads, path.read_bytes().splitlines()):
            groups.setdefault(sample["group"], [len(sample["prompt_ids"])]).append(len(sample["completion_ids"]))
        steps.append(list(groups.values()))
    return steps
