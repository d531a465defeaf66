"""Fingerprints of what a checkpoint does not hold: the base weights, the tokenizer and the chat template.

They depend on the content alone, so a model may be moved, copied, or saved again in other shards.
"""

import hashlib
import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import utils
from transformers.utils import cached_file

from lightrft_like.config import ModelConfig
from lightrft_like.data.pretrained import Pretrained, loading
from lightrft_like.errors import UserError, first_line

# A larger model is sampled, evenly within every tensor, and about this many of its values are read.
SAMPLED_VALUES = 2**28
_BLOCK_VALUES = 2**15  # neighbouring values, which cost a disk one read
# In the order in which transformers, and then peft, look for them.
_MODEL_FILES = (utils.SAFE_WEIGHTS_NAME, utils.SAFE_WEIGHTS_INDEX_NAME, utils.WEIGHTS_NAME, utils.WEIGHTS_INDEX_NAME)
_ADAPTER_FILES = (utils.ADAPTER_SAFE_WEIGHTS_NAME, utils.ADAPTER_WEIGHTS_NAME)
_ADAPTER_SCALING = ("lora_alpha", "alpha_pattern", "use_rslora")
# Two tokenizers with one vocabulary may still normalise or merge differently.
_TOKENIZER_PROBE = "The QUICK fox's 12345.67 naïve 数学 answers:\n\n\t  def f(x): return x**2  "
_WHAT = {  # the setting to name, and what of it has changed
    "weights": ("model.path", "the weights are"),
    "tokenizer": ("model.path", "the tokenizer is"),
    "template": ("model.chat_template", "the chat template is"),
    "adapter": ("model.adapter", "the adapter is"),
    "critic": ("model.critic_path", "the critic's weights are"),
}


def model_fingerprints(config: ModelConfig, pretrained: Pretrained) -> dict[str, str]:
    tokenizer = pretrained.tokenizer
    probe = tokenizer.encode(_TOKENIZER_PROBE, add_special_tokens=False)
    found = {
        "weights": weights_fingerprint(config.path, "model.path"),
        "tokenizer": _digest([tokenizer.get_vocab(), probe]),
        "template": _digest(pretrained.processor.chat_template or tokenizer.chat_template),
    }
    if config.adapter:
        found["adapter"] = _adapter_fingerprint(config.adapter)
    if config.critic_path:
        found["critic"] = weights_fingerprint(config.critic_path, "model.critic_path")
    return found


def refuse_other_model(found: Mapping[str, str], state: Mapping[str, Any], checkpoint: Path, remedy: str) -> None:
    """`state` is the checkpoint's. One of format 1 has no fingerprints, so it passes."""
    for name, stored in state.get("model_fingerprints", {}).items():
        if found.get(name, stored) != stored:
            key, what = _WHAT[name]
            raise UserError(f"{key}: {what} not what {checkpoint} was trained with; {remedy}")


def weights_fingerprint(path: str, key: str, names: tuple[str, ...] = _MODEL_FILES) -> str:
    """`path` is a folder or a hub id, and `key` is the setting that names it."""
    tensors: dict[str, Tensor] = {}
    with loading(key, path):
        for file in _weight_files(path, names):
            tensors |= _mapped(file)
    total = sum(tensor.numel() for tensor in tensors.values())
    most = total if total <= SAMPLED_VALUES else max(1, SAMPLED_VALUES // len(tensors))
    return _digest({name: [list(tensor.shape), _checksum(tensor, most)] for name, tensor in tensors.items()})


def _adapter_fingerprint(path: str) -> str:
    with loading("model.adapter", path):
        settings = json.loads(Path(str(cached_file(path, utils.ADAPTER_CONFIG_NAME))).read_bytes())
    scaling = [settings.get(name) or None for name in _ADAPTER_SCALING]
    return _digest([weights_fingerprint(path, "model.adapter", _ADAPTER_FILES), scaling])


def _weight_files(path: str, names: tuple[str, ...]) -> list[str]:
    for name in names:
        if file := cached_file(path, name, _raise_exceptions_for_missing_entries=False):
            return utils.hub.get_checkpoint_shard_files(path, file)[0] if name.endswith(".json") else [file]
    return []  # loading the model will say what is missing


def _mapped(file: str) -> dict[str, Tensor]:
    """The file's tensors, mapped into memory, so that only the values that are used get read."""
    try:
        if file.endswith(".safetensors"):
            return load_file(file)
        stored = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except (SafetensorError, RuntimeError) as error:
        raise OSError(f"{Path(file).name}: {first_line(error)}") from error
    return {name: value for name, value in stored.items() if isinstance(value, Tensor)}


def _checksum(tensor: Tensor, most: int) -> int:
    """Of all values if there are at most `most`, and otherwise of evenly spaced blocks that have that many."""
    values = tensor.detach().flatten()
    if len(values) <= most:
        blocks = list(values.split(_BLOCK_VALUES * 32))
    else:
        length = min(most, _BLOCK_VALUES)
        count = most // length
        starts = [(len(values) - length) * index // max(1, count - 1) for index in range(count)]
        blocks = [values[start : start + length] for start in starts]
    checksum = 0
    for block in blocks:
        # As they are loaded, so that a copy in a wider type counts as the same.
        loaded = block.float() if block.is_floating_point() else block
        checksum = zlib.crc32(loaded.contiguous().numpy().data, checksum)
    return checksum


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
