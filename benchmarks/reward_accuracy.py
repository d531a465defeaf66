"""Held-out accuracy of `reward` and of TRL's RewardTrainer, with the same model, pairs and settings."""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import transformers
import trl

import lightrft_like

MODEL, MAX_TOKENS, STEPS, PAIRS_PER_STEP, RATE = "distilbert/distilgpt2", 256, 32, 8, 5e-5
Rows = list[dict[str, str]]


def split_by_prompt(path: Path) -> tuple[Rows, Rows]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    rows = [{"prompt": r["prompt"] + "\n", "chosen": str(r["chosen"]), "rejected": str(r["rejected"])} for r in rows]
    sides = ("chosen", "rejected")
    rows = [
        r for r in rows if all(r[s].strip() and len(tokenizer.encode(r["prompt"] + r[s])) < MAX_TOKENS for s in sides)
    ]
    prompts = sorted({row["prompt"] for row in rows})
    held_out = set(random.Random(0).sample(prompts, len(prompts) // 4))
    return [row for row in rows if row["prompt"] not in held_out], [row for row in rows if row["prompt"] in held_out]


def ours(train: Rows, test: Rows, seed: int, folder: str) -> float:
    config: dict[str, Any] = {
        "model": {"path": MODEL},
        "data": {"rows_per_step": PAIRS_PER_STEP},
        "optim": {"learning_rate": RATE, "schedule": "linear"},
        "run": {"output_dir": folder, "max_steps": STEPS, "seed": seed, "eval_every": 0, "save_every": 0},
    }
    return lightrft_like.reward(config, train, test).metrics[-1]["eval/accuracy"]


def theirs(train: Rows, test: Rows, seed: int, folder: str) -> float:
    settings = trl.RewardConfig(
        folder, max_steps=STEPS, per_device_train_batch_size=PAIRS_PER_STEP, per_device_eval_batch_size=1,
        learning_rate=RATE, seed=seed, use_cpu=True, bf16=False, activation_checkpointing=False, report_to="none",
        save_strategy="no", disable_tqdm=True,
    )  # fmt: skip
    train_set, test_set = map(datasets.Dataset.from_list, (train, test))
    trainer = trl.RewardTrainer(MODEL, settings, train_dataset=train_set, eval_dataset=test_set)
    trainer.train()
    trainer.evaluate()
    return trainer.state.log_history[-1]["eval_accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path, help="JSONL with prompt, chosen and rejected")
    train, test = split_by_prompt(parser.parse_args().pairs)
    print(f"{len(train)} training pairs, {len(test)} held out")
    for seed in (0, 1):
        for name, run in (("lightrft_like", ours), ("TRL", theirs)):
            with tempfile.TemporaryDirectory() as folder:
                start = time.perf_counter()
                accuracy = run(train, test, seed, folder)
            print(f"{name}, seed {seed}: accuracy {accuracy:.3f} ({time.perf_counter() - start:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
