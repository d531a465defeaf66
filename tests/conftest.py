import functools
import os

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

import pytest
import tiny
from hypothesis import settings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    """Saves each architecture once."""
    return functools.cache(lambda name: tiny.save_text_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def llama(text_model):
    return text_model("llama-tied")
