"""The versions and devices on this machine, and the fast paths that a job gets here."""

import os
import platform
from importlib import metadata

import torch
import torch.distributed as dist

from lightrft_like import kernels
from lightrft_like.distributed import World
from lightrft_like.engines.base import Engine
from lightrft_like.engines.native.engine import NativeEngine
from lightrft_like.strategies.factory import compute_dtype
from lightrft_like.strategies.placement import memory_of
from lightrft_like.tools.doctor.output import GB, dtype_name, print_fact, print_title
from lightrft_like.trainers.job import Job

_PACKAGES = ("lightrft-like", "torch", "transformers", "datasets", "peft", "bitsandbytes", "flash-attn", "deepspeed",
             "vllm", "sglang", "tensorboard", "wandb")  # fmt: skip


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def describe_machine() -> None:
    print("Versions")
    print_fact("python", platform.python_version())
    for package in _PACKAGES:
        print_fact(package, installed_version(package) or "not installed")

    print_title("Devices")
    _, host_memory = memory_of(torch.device("cpu"))
    print_fact("cpu", f"{platform.machine()}, {os.cpu_count()} cores, {host_memory / GB:.0f} GB")
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        print_fact(f"cuda:{index}", f"{gpu.name}, {gpu.total_memory / GB:.0f} GB, CUDA {torch.version.cuda}")
    if not torch.cuda.is_available():
        print_fact("cuda", "no GPU is visible" if torch.version.cuda else "this build of torch has no CUDA")
    print_fact("precision", f"`auto` is {dtype_name(compute_dtype('auto', World.single().device))}")
    backends = {"gloo": dist.is_gloo_available(), "nccl": dist.is_nccl_available() and torch.cuda.is_available()}
    print_fact("collectives", ", ".join(name for name, available in backends.items() if available))


def describe_fast_paths(job: Job, engine: Engine | None, attention: str | None) -> None:
    """`attention` is the path that the probe chose for the model, or None if its weights were not loaded."""
    config = job.config
    print_title("Fast paths on this machine")
    kernel = "PyTorch"
    if attention is None:
        print_fact("attention", "not probed")
    elif attention == "shared":
        print_fact("attention", "shared: a group pays for its prompt once")
        heads = torch.empty(1, 8, 1, 128, dtype=job.strategy.dtype, device=job.world.device)  # of a typical size
        kernel = kernels.attention_name(heads)
    else:
        print_fact("attention", f"plain ({attention}): prompts are not shared")
    print_fact("kernel", f"{kernel}, in {dtype_name(job.strategy.dtype)}")

    if engine:
        print_fact("engine", engine.name)
        if attention == "shared" and isinstance(engine, NativeEngine):
            print_fact("decoding", engine.speed_ups)
        updates = config.optim.updates_per_step * config.optim.epochs_per_step
        print_fact("updates a step", "1, so none needs clipping" if updates == 1 else f"{updates}, after an extra pass")

    if not config.has_reference:
        print_fact("reference", "none is loaded")
    else:
        print_fact("reference", "the actor's own frozen weights" if config.model.trains_part else "a second model")
    if job.pretrained.multimodal:
        frozen = config.model.freeze_towers or config.model.train_layers
        print_fact("towers", "frozen, so media is encoded once a step" if frozen else "trained")
