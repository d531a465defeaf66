import functools
import os

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
if not os.environ.get("TEST_ON_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest
import tiny
import tiny_media
import torch
from hypothesis import settings

from lightrft_like import kernels
from lightrft_like.strategies.ddp import TorchLearner

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    """Saves each architecture once."""
    return functools.cache(lambda name: tiny.save_text_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def llama(text_model):
    return text_model("llama-tied")


@pytest.fixture(scope="session")
def media_model(tmp_path_factory):
    return functools.cache(lambda name: tiny_media.save_media_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def gradients(monkeypatch):
    """The raw gradient of every update in one process, by parameter name."""
    seen, step = [], TorchLearner.step

    def recording(self, rate):
        seen.append({n: torch.zeros_like(p) if p.grad is None else p.grad.clone() for n, p in self.parameters.items()})
        return step(self, rate)

    monkeypatch.setattr(TorchLearner, "step", recording)
    return seen


@pytest.fixture
def without_cpu_kernels(monkeypatch):
    """Runs a test on the torch code that GPUs use, in this process and in any that it starts."""
    monkeypatch.setenv("LIGHTRFT_CPU_KERNELS", "0")
    monkeypatch.setattr(kernels.cpu, "ENABLED", False)
