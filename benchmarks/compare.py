"""Time lightrft_like and TRL on the same workloads, one after the other, each in a process of its own.

The figure is tokens per second over whole steps, the first step left out. Run it on an idle machine.
"""

import argparse
import importlib
import json
import os
import resource
import subprocess
import sys
import tempfile
from dataclasses import replace
from typing import Any

from workloads import WORKLOADS, Workload, make_rows

PATCHES = 1024  # of SmolVLM's picture


def save_scorer(work: Workload, folder: str) -> None:
    """PPO's reward model: the policy's body under a random head."""
    import transformers

    transformers.set_seed(0)
    options = {"num_labels": 1, "dtype": "float32", "pad_token_id": 0}
    transformers.AutoModelForSequenceClassification.from_pretrained(work.model, **options).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(work.model).save_pretrained(folder)


def measure(side: str, work: Workload, options: argparse.Namespace) -> dict[str, Any]:
    rows = make_rows(work, options.gsm8k, options.pairs, options.seed)
    with tempfile.TemporaryDirectory() as folder:
        if work.trainer == "ppo":
            save_scorer(work, f"{folder}/scorer")
        steps = importlib.import_module(side).run(work, rows, folder)[1:]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    seconds, tokens = (sum(step[name] for step in steps) / len(steps) for name in ("step_seconds", "completion_tokens"))
    result = {"seconds": seconds, "tokens": tokens, "gb": peak, "share": "-"}
    if (side, work.trainer) == ("ours", "grpo"):
        from arithmetic import Sizes, matrix_rate

        sizes, rate = Sizes(work.model), matrix_rate()
        needed = sum(sizes.step(work, step["lengths"], PATCHES) for step in steps) / len(steps)
        result["share"] = f"{needed / seconds / rate:.0%} of {rate / 1e9:.0f}"
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"{', '.join(WORKLOADS)}; default: all that have their input")
    parser.add_argument("--gsm8k", default="openai/gsm8k", help="train.jsonl, or the hub id")
    parser.add_argument("--pairs", help="for sft, dpo and reward: JSONL with the strings prompt, chosen and rejected")
    parser.add_argument("--ppo-trl", help="for PPO: a folder with TRL 1.12, the last release that has it")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--micro-batch", type=int, help="TRL's")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=["ours", "peer"], help="measure one side of one workload, and print JSON")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        changes = {name: value for name in ("steps", "micro_batch") if (value := getattr(options, name))}
        work = replace(WORKLOADS[options.one or options.workloads[0]], **changes)
        print(json.dumps(measure(options.only, work, options)))
        return
    sides = "TRL: s/step, tokens/s, peak GB | Ours: s/step, tokens/s, peak GB"
    print(f"| Workload | {sides} | Speed | Memory | Share of GFLOP/s |\n|" + "---|" * 6, flush=True)
    inputs = {"grpo": True, "ppo": options.ppo_trl}
    for name in options.workloads or [n for n, work in WORKLOADS.items() if inputs.get(work.trainer, options.pairs)]:
        work = WORKLOADS[name]
        older = {"PYTHONPATH": options.ppo_trl} if work.trainer == "ppo" and options.ppo_trl else {}
        command = [sys.executable, __file__, *sys.argv[1:], "--one", name, "--only"]
        peer, ours = (
            json.loads(subprocess.check_output([*command, side], env=os.environ | variables).splitlines()[-1])
            for side, variables in (("peer", older), ("ours", {}))
        )
        for side in (peer, ours):  # offline, both take the same rows
            side["speed"] = (side if work.online else ours)["tokens"] / side["seconds"]
        cells = " | ".join("{seconds:.1f}, {speed:.1f}, {gb:.1f}".format(**side) for side in (peer, ours))
        ratios = f"{ours['speed'] / peer['speed']:.2f}x | {ours['gb'] / peer['gb']:.0%}"
        print(f"| `{name}` | {cells} | {ratios} | {ours['share']} |", flush=True)


if __name__ == "__main__":
    main()
