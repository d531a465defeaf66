"""What a rank holds at an update (weights, gradients, optimizer state and the back end's buffers), against the formula.

Without arguments it measures every strategy. `--table` prints the formula's figures for large models instead.
"""

import argparse
import gc
import os
import subprocess
import sys
import tempfile

import torch

import lightrft_like
from lightrft_like.strategies import Footprint, Learner

STRATEGIES = {"ddp": {"name": "ddp"}, "fsdp": {"name": "fsdp"}}
STRATEGIES |= {f"zero{stage}": {"name": "deepspeed", "zero_stage": stage} for stage in (1, 2, 3)}


def live_bytes() -> int:
    """Of all tensors in this process, each storage counted once."""
    gc.collect()
    tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    local = (getattr(tensor, "_local_tensor", tensor) for tensor in tensors)
    storages = (tensor.untyped_storage() for tensor in local if not tensor.is_meta)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def measure(options: argparse.Namespace) -> None:
    def report(learner: Learner, _rate: float) -> None:
        world = learner.strategy.world
        size = sum(getattr(p, "ds_numel", p.numel()) for p in learner.parameters.values())
        formula = Footprint(size, 0).bytes_per_rank(options.one, world.size, learner.strategy.dtype.itemsize)
        held = max(world.gather(live_bytes()))
        if world.is_main:
            cells = options.one, world.size, options.precision, f"{held / 2**30:.2f}", f"{formula / 2**30:.2f}"
            print("|", " | ".join(map(str, cells)), f"| {held / (16 * size):.0%} |", flush=True)
        raise SystemExit

    Learner.step = report
    config = {
        "model": {"path": options.model, "precision": options.precision},
        "data": {"rows_per_step": 2},
        "strategy": STRATEGIES[options.one],
        "run": {"output_dir": options.folder},
    }
    lightrft_like.sft(config, [{"text": "One two."}] * 2)


def table() -> None:
    print("| Model | GPUs |", " | ".join(STRATEGIES), "| The engine's copy |\n|" + "---|" * (len(STRATEGIES) + 3))
    for billions in (0.5, 7, 32, 72):
        size = int(billions * 1e9)
        for ranks in (8, 16, 32, 64):
            cells = (f"{Footprint(size, size).bytes_per_rank(name, ranks, 2) / 2**30:.1f}" for name in STRATEGIES)
            print(f"| {billions}B | {ranks} |", " | ".join(cells), f"| {2 * size / 2**30:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--table", action="store_true")
    parser.add_argument("--one", choices=STRATEGIES, help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.table or options.one:
        return table() if options.table else measure(options)
    print(
        "| Strategy | Ranks | Compute | Measured GB | Formula GB | Of 16 bytes a parameter |\n|" + "---|" * 6,
        flush=True,
    )
    for name in STRATEGIES:
        launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"] * (name != "ddp")
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, *launcher, __file__, *sys.argv[1:], "--one", name, "--folder", folder]
            subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})


if __name__ == "__main__":
    main()
