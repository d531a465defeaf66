"""On one GPU: check bf16 log-probs and gradients against the stock forward pass, then time GRPO beside TRL.

It needs no network. Every part runs in a process of its own, and what does not end within the time limit is reported
as unfinished. The exit status is 1 if a check fails or a part of ours does not finish.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from importlib.util import find_spec
from typing import Any
from unittest import mock

from workloads import Workload

WORK = {
    "0.5B": Workload("grpo", "math", 16, 256, 0.04, micro_batch=32),
    "VL-3B": Workload("grpo", "vision", 4, 128, 0.0, micro_batch=16),
    "7B": Workload("grpo", "math", 4, 128, 0.04, micro_batch=16, lora_rank=16),
}
PROMPT_TOKENS = 256
SLACK = 2.0  # how many times the stock model's own error in bf16 ours may be


def check(name: str, work: Workload, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Errors against the stock model in fp32: ours in bf16, and the stock model's own in bf16."""
    import shapes
    import torch

    from lightrft_like.config import DataConfig, ModelConfig
    from lightrft_like.data.dataset import Dataset
    from lightrft_like.data.encoding.encoder import Encoder
    from lightrft_like.data.pretrained import Pretrained
    from lightrft_like.data.types import Group, Rollout
    from lightrft_like.distributed import World
    from lightrft_like.models.loading import ModelLoader
    from lightrft_like.models.media import stock_inputs

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    config = ModelConfig(path=work.model)
    pretrained = Pretrained(config)
    prompt = Dataset("train", rows, Encoder(pretrained, DataConfig()), "prompts", None).group(0).prompt
    torch.manual_seed(0)
    rollouts = [Rollout(torch.randint(8, 400, (n,)).tolist(), torch.ones(n, dtype=torch.bool)) for n in (48, 17, 33)]
    factors = torch.linspace(-1, 2, sum(rollout.num_trained_tokens for rollout in rollouts), device=device)

    def outcome(model: Any, forward: Any, low: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """The gradient is that of the query projections, which all of attention reaches, and which fit in memory."""
        watched = [p for key, p in model.requires_grad_(False).named_parameters() if "q_proj.weight" in key]
        for parameter in watched:
            parameter.requires_grad_()
        with torch.autocast(device.type, torch.bfloat16, enabled=low):
            logprobs = forward()
        gradients = torch.autograd.grad(logprobs @ factors, watched)
        return logprobs.detach().cpu(), torch.cat([gradient.flatten() for gradient in gradients]).cpu()

    def separately() -> torch.Tensor:
        parts = []
        for rollout in rollouts:
            logits = stock(**stock_inputs(prompt, rollout.ids, device)).logits[0, len(prompt.ids) - 1 : -1]
            parts.append(logits.float().log_softmax(-1)[range(len(logits)), rollout.ids])
        return torch.cat(parts)

    stock = shapes.model_class(name).from_pretrained(work.model).to(device).float()
    exact, rounded = outcome(stock, separately, False), outcome(stock, separately, True)
    stock = None
    torch.cuda.empty_cache()
    actor = ModelLoader(config, pretrained, [prompt] * bool(prompt.media), World(device=device)).actor().to(device)
    ours = outcome(actor, lambda: actor([Group(prompt, rollouts)])[0], True)
    errors = [
        [(own[0] - exact[0]).abs().mean().item(), ((own[1] - exact[1]).norm() / exact[1].norm()).item()]
        for own in (ours, rounded)
    ]
    passed = actor.backbone.shared and all(a <= SLACK * b for a, b in zip(*errors, strict=True))
    text = "log-probs {:.2g}, gradient {:.2g}; stock in bf16: {:.2g}, {:.2g}".format(*errors[0], *errors[1])
    return {"text": f"{'passed' if passed else 'FAILED'}: {text}", "failed": not passed}


def time_ours(work: Workload, rows: list[dict[str, Any]], folder: str) -> dict[str, Any]:
    import ours
    import shapes
    import torch
    from arithmetic import Sizes, bandwidth, matrix_rate

    from lightrft_like.trainers.checkpointing import Checkpointing

    config = ours.settings(work, folder)
    config["rollout"]["engine"] = "native"
    # Saving writes tens of GB, and is not part of a step.
    with mock.patch.multiple(Checkpointing, save=mock.DEFAULT, export=mock.DEFAULT):
        step = ours.run(work, rows, folder, config)[-1]
    sizes, passes = Sizes(work.model), 2 if work.lora_rank else 3
    share = passes * sum(sizes.forward(step["lengths"], shapes.PATCHES)) / step["update_seconds"] / matrix_rate()
    floor = sizes.decoding_bytes(step["lengths"], 2 if torch.cuda.is_available() else 4) / bandwidth()
    text = f"update at {share:.0%} of the matrix rate; sampling in {step['sample_seconds'] / floor:.1f}x the floor"
    return step | {"text": text}


def run_part(part: str, name: str, model: str, tiny: bool) -> dict[str, Any]:
    import shapes

    work = replace(WORK[name], model=model, **({"prompts": 1, "new_tokens": 8, "micro_batch": 4} if tiny else {}))
    rows = shapes.make_rows(name, work.steps * work.prompts, PROMPT_TOKENS)
    if part == "check":
        shapes.save_model(name, model, tiny)
        return check(name, work, rows)
    with tempfile.TemporaryDirectory() as folder:
        if part == "ours":
            return time_ours(work, rows, folder)
        import peer
        import torch

        options = (
            {"use_vllm": True, "vllm_mode": "colocate", "vllm_enable_sleep_mode": True} if part == "trl-vllm" else {}
        )
        options["model_init_kwargs"] = {"dtype": "float32" if tiny else "bfloat16"}  # its fastest, and it fits
        while True:
            try:
                return peer.run(work, rows, folder, **options)[-1] | {"text": f"micro-batch {work.micro_batch}"}
            except torch.OutOfMemoryError:
                if work.micro_batch == 1:
                    raise
            work = replace(work, micro_batch=work.micro_batch // 2)
            gc.collect()
            torch.cuda.empty_cache()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(WORK), help=", ".join(WORK))
    parser.add_argument("--seconds", type=float, default=470, help="the limit on the whole run")
    parser.add_argument("--tiny", action="store_true", help="tiny shapes, which show on a CPU that this script works")
    parser.add_argument("--part", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.part:
        print(json.dumps(run_part(options.part[0], options.models[0], options.part[1], options.tiny)))
        return 0
    end, failed = time.monotonic() + options.seconds, False
    import torch

    if not (options.tiny or torch.cuda.is_available()):
        parser.error("there is no GPU; --tiny runs without one")
    print(f"{torch.cuda.get_device_name() if torch.cuda.is_available() else 'CPU'}, torch {torch.__version__}")
    print("| Model | Part | s/step | Tokens/s | Ours is | Notes |\n|" + "---|" * 6, flush=True)
    peer = "trl-vllm" if find_spec("vllm") and not options.tiny else "trl"
    # Ours come first, so that a slow peer cannot use up their time.
    parts = [(name, part) for own in (["check", "ours"], [peer]) for name in options.models for part in own]
    speeds: dict[tuple[str, str], float] = {}
    with tempfile.TemporaryDirectory() as models:
        for name, part in parts:
            command = [sys.executable, __file__, name, "--part", part, f"{models}/{name}", *["--tiny"] * options.tiny]
            result = launch(command, end - time.monotonic())
            cells = ["", "", ""]
            if seconds := result.get("step_seconds"):
                speeds[name, part] = speed = result["completion_tokens"] / seconds
                ratio = f"{speeds[name, 'ours'] / speed:.2f}x" if part != "ours" and (name, "ours") in speeds else ""
                cells = [f"{seconds:.2f}", f"{speed:.0f}", ratio]
            elif part == "trl-vllm":
                parts.append((name, "trl"))
            failed |= part in ("check", "ours") and result.get("failed", False)
            print("|", " | ".join([name, part, *cells, result.get("text", "")]), "|", flush=True)
    return int(failed)


def launch(command: list[str], seconds: float) -> dict[str, Any]:
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1"}
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=seconds, env=os.environ | offline)
    except subprocess.TimeoutExpired:
        return {"text": "unfinished within the time limit", "failed": True}
    if done.returncode:
        print(done.stderr[-3000:], file=sys.stderr)
        return {"text": f"ended with status {done.returncode}", "failed": True}
    return json.loads(next(line for line in reversed(done.stdout.splitlines()) if line.startswith('{"')))


if __name__ == "__main__":
    sys.exit(main())
