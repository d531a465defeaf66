"""Scoring and update with the top 2 layers of SmolLM2-135M trained: sharing the frozen trunk, or only freezing it."""

import argparse
import json
import tempfile
import zlib
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import lightrft_like
from lightrft_like.models import backbone


def seconds(algorithm: str, rows: list[dict[str, str]], shared: bool) -> float:
    """Of the second step. The reward is a hash, so that no sample is skipped."""
    with (
        tempfile.TemporaryDirectory() as folder,
        nullcontext() if shared else mock.patch.object(backbone, "reusing_frozen_layers", lambda *_: nullcontext()),
    ):
        config = {
            "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct", "train_layers": 2},
            "algorithm": algorithm,
            "rollout": {"prompts_per_step": 2, "group_size": 4, "max_new_tokens": 32},
            "run": {"output_dir": folder, "max_steps": 2},
        }
        result = lightrft_like.train(
            config, lambda completions: [zlib.crc32(c.encode()) / 2**32 for c in completions], rows
        )
    return result.metrics[-1]["score_seconds"] + result.metrics[-1]["update_seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl")
    rows = [json.loads(line) for line in parser.parse_args().gsm8k.read_text().splitlines()[:4]]
    for algorithm in ("grpo", "ppo"):
        frozen, shared = (seconds(algorithm, rows, own) for own in (False, True))
        print(f"{algorithm}: {frozen:.2f} s frozen, {shared:.2f} s shared, {frozen / shared:.2f}x")


if __name__ == "__main__":
    main()
