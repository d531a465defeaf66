"""Holds a change that should not alter results to that: it records seeded jobs before, and compares them after.

    python benchmarks/same_results.py record out/before     # on the old code
    python benchmarks/same_results.py compare out/before    # on the new code, on the same machine

The jobs use tiny random models and only the public API. Metrics, samples and weights must be equal bit for bit, or
within --tolerance.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import tiny
import tiny_media

import lightrft_like

QUESTIONS = [{"prompt": f"{a} and {'x' * b}?", "answer": str(a + b)} for a in range(3) for b in range(2)]
PAIRS = [{"prompt": row["prompt"], "chosen": "yes " * (i + 1), "rejected": "no"} for i, row in enumerate(QUESTIONS)]
REPLIES = [{"prompt": row["prompt"], "completion": row["chosen"], "reward": i % 3} for i, row in enumerate(PAIRS)]
PICTURES = [{"prompt": "What?", "image": tiny_media.make_media("image", seed)} for seed in range(2)]
SAMPLING = {"rollout.prompts_per_step": 2, "rollout.group_size": 4, "rollout.max_new_tokens": 8}
SEVERAL = {"optim.updates_per_step": 2}


class Corridor:
    def reset(self, seed):
        self.steps = 0

    def step(self, action):
        self.steps += 1
        return "On.", len(action) / 10, self.steps == 2


def low_ids(completion_ids, **_):
    return [sum(token < 100 for token in ids) / len(ids) + ids[0] / 1e4 for ids in completion_ids]


def per_token(completion_ids, **_):
    return [[token / 300 for token in ids] for ids in completion_ids]


# name: (command, model, rows, settings, further arguments)
JOBS = {
    "grpo": ("train", "text", QUESTIONS, SAMPLING, {"eval_data": QUESTIONS}),
    "ppo-lora": ("train", "text", QUESTIONS, SAMPLING | SEVERAL | {"algorithm.name": "ppo", "model.lora_rank": 2}, {}),
    "dapo-replay": (
        "train",
        "text",
        QUESTIONS,
        SAMPLING | {"algorithm.name": "dapo", "algorithm.replay_groups": 1},
        {},
    ),
    "rloo-stale": (
        "train",
        "text",
        QUESTIONS,
        SAMPLING | {"algorithm.name": "rloo", "rollout.sync_every": 2, "algorithm.kl_target": 0.01},
        {"rewards": [per_token]},
    ),
    "gspo-window": ("train", "window", QUESTIONS, SAMPLING | {"algorithm.name": "gspo"}, {}),
    "fire-entropy": (
        "train",
        "text",
        QUESTIONS,
        SAMPLING | {"rollout.first_token_temperature": 5, "algorithm.high_entropy_share": 0.5},
        {},
    ),
    "episodes": (
        "train",
        "text",
        QUESTIONS,
        SAMPLING | {"rollout.max_new_tokens": 80, "rollout.max_turn_tokens": 4, "rollout.environment": "x:y"},
        {"environment": Corridor},
    ),
    "pictures": ("train", "vision", PICTURES, SAMPLING, {}),
    "sft": ("sft", "text", REPLIES, {"data.rows_per_step": 4, "optim.ema_decay": 0.5}, {"eval_data": REPLIES}),
    "dpo": ("dpo", "text", PAIRS, {"data.rows_per_step": 4}, {"eval_data": PAIRS}),
    "reward": ("reward", "text", PAIRS, {"data.rows_per_step": 4}, {}),
    "ilql": ("ilql", "text", REPLIES, {"data.rows_per_step": 4}, {}),
}


def nested(flat: dict) -> dict:
    tree: dict = {}
    for key, value in flat.items():
        section, name = key.split(".")
        tree.setdefault(section, {})[name] = value
    return tree


def run(name: str, models: Path, folder: Path) -> dict:
    command, model, rows, settings, arguments = JOBS[name]
    settings = settings | {"model.path": str(models / model), "model.precision": "fp32", "optim.learning_rate": 1e-3}
    settings |= {"run.output_dir": str(folder), "run.max_steps": 4}
    arguments = ({"rewards": [low_ids]} if command == "train" else {}) | arguments
    result = getattr(lightrft_like, command)(nested(settings), data=rows, **arguments)
    lines = [json.loads(line) for file in sorted(folder.glob("trajectories/*.jsonl")) for line in file.open()]
    return {
        "metrics": [{key: value for key, value in line.items() if "second" not in key} for line in result.metrics],
        "samples": [line["completion_ids"] for line in lines],
        "weights": load_file(result.model_dir / "model.safetensors"),
    }


def largest_difference(old: dict, new: dict) -> float:
    if old["samples"] != new["samples"]:
        return float("inf")
    gaps = [(weight - new["weights"][name]).abs().max().item() for name, weight in old["weights"].items()]
    for before, after in zip(old["metrics"], new["metrics"], strict=True):
        gaps += [abs(value - after[key]) for key, value in before.items() if value != after[key]]
    return max(gaps)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--tolerance", type=float, default=0.0)
    given = parser.parse_args()
    torch.set_num_threads(1)
    if given.action == "record":
        tiny.save_text_model(given.folder / "text")
        tiny.save_text_model(given.folder / "window", "mistral-window")
        tiny_media.save_media_model(given.folder / "vision", "qwen2.5-vl")
    differences = {}
    for name in given.jobs:
        with tempfile.TemporaryDirectory() as scratch:
            found = run(name, given.folder, Path(scratch))
        if given.action == "record":
            torch.save(found, given.folder / f"{name}.pt")
        else:
            differences[name] = largest_difference(torch.load(given.folder / f"{name}.pt"), found)
    for name, difference in differences.items():
        print(f"{name:14} {'equal' if difference == 0 else f'differs by {difference:.2g}'}")
    return int(any(difference > given.tolerance for difference in differences.values()))


if __name__ == "__main__":
    sys.exit(main())
