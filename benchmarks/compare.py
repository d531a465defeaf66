"""Time lightrft_like and TRL on the same workloads, one after the other, each in a process of its own.

The figure is completion tokens per second over whole steps, the first step left out. Run it on an idle machine.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from typing import Any

from workloads import GROUP_SIZE, LEARNING_RATE, WORKLOADS, Workload, make_rows, noise

Steps = list[tuple[int, float]]  # tokens, seconds


def run_ours(work: Workload, rows: list[dict[str, Any]], steps: int, folder: str) -> Steps:
    import torch

    import lightrft_like

    precision = "bf16" if torch.cuda.is_available() else "fp32"
    config = {
        "model": {"path": work.model, "processor_kwargs": work.processor_kwargs or {}, "precision": precision},
        "data": {"shuffle": False},
        "algorithm": {"name": "grpo", "kl_coef": work.kl_coef},
        "rollout": {"prompts_per_step": work.prompts, "group_size": GROUP_SIZE, "max_new_tokens": work.new_tokens},
        "optim": {"learning_rate": LEARNING_RATE},
        "run": {"output_dir": folder, "max_steps": steps},
    }
    metrics = lightrft_like.train(config, [noise], rows).metrics
    return [(line["completion_tokens"], line["step_seconds"]) for line in metrics]


def run_trl(work: Workload, rows: list[dict[str, Any]], steps: int, folder: str) -> Steps:
    """At the fastest settings known for it: no checkpointing, micro-batches of 4 and, on a CPU, fp32."""
    import datasets
    import torch
    import transformers
    import trl

    cuda, tokens, clock = torch.cuda.is_available(), [], []

    def counted(completion_ids: list[list[int]], **_: Any) -> list[float]:
        tokens.append(sum(len(ids) for ids in completion_ids))
        return noise(completion_ids)

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            if cuda:
                torch.cuda.synchronize()
            clock.append(time.perf_counter())

        on_step_end = on_step_begin

    settings = trl.GRPOConfig(
        folder, max_steps=steps, learning_rate=LEARNING_RATE, beta=work.kl_coef, seed=0, shuffle_dataset=False,
        num_generations=GROUP_SIZE, max_completion_length=work.new_tokens, per_device_train_batch_size=4,
        gradient_accumulation_steps=work.prompts * GROUP_SIZE // 4, activation_checkpointing=False, bf16=cuda,
        use_cpu=not cuda, save_strategy="no", report_to="none", disable_tqdm=True,
    )  # fmt: skip
    processor = transformers.AutoProcessor.from_pretrained(
        work.model, padding_side="left", **work.processor_kwargs or {}
    )
    data = datasets.Dataset.from_list(rows)
    trl.GRPOTrainer(work.model, counted, settings, data, processing_class=processor, callbacks=[Clock()]).train()
    return [(count, end - begin) for count, begin, end in zip(tokens, clock[::2], clock[1::2], strict=True)]


def measure(side: str, name: str, options: argparse.Namespace) -> dict[str, float]:
    work = WORKLOADS[name]
    rows = make_rows(name, options.steps * work.prompts, options.gsm8k, options.seed)
    with tempfile.TemporaryDirectory() as folder:
        timed = {"ours": run_ours, "trl": run_trl}[side](work, rows, options.steps, folder)[1:]
    tokens, seconds = map(sum, zip(*timed, strict=True))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    return {"seconds": seconds / len(timed), "speed": tokens / seconds, "gb": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--gsm8k", default="openai/gsm8k", help="train.jsonl, or the hub id")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=["ours", "trl"], help="measure one side of one workload, and print JSON")
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure(options.only, options.workloads[0], options)))
        return
    print("| Workload | TRL: s/step, tokens/s, peak GB | Ours: s/step, tokens/s, peak GB | Ratio |\n|---|---|---|---|")
    shared = ["--gsm8k", options.gsm8k, "--steps", str(options.steps), "--seed", str(options.seed)]
    for name in options.workloads:
        outputs = (
            subprocess.check_output([sys.executable, __file__, name, "--only", s, *shared]) for s in ("trl", "ours")
        )
        peer, ours = (json.loads(output.splitlines()[-1]) for output in outputs)
        cells = " | ".join("{seconds:.1f}, {speed:.1f}, {gb:.1f}".format(**side) for side in (peer, ours))
        print(f"| `{name}` | {cells} | {ours['speed'] / peer['speed']:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
