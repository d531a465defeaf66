"""Fingerprints of what a checkpoint does not hold: the base's weights and settings, its tokenizer and its template.

They depend on the content alone, so a model may be moved, copied, or saved again in other shards.
"""

import copy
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
from lightrft_like.runs.state import read_state
from lightrft_like.transformers_internals import optional_file

# A larger model is sampled, evenly within every tensor, and about this many of its values are read.
SAMPLED_VALUES = 2**28
_BLOCK_VALUES = 2**15  # neighbouring values, which cost a disk one read
# In the order in which transformers, and then peft, look for them.
_MODEL_FILES = (utils.SAFE_WEIGHTS_NAME, utils.SAFE_WEIGHTS_INDEX_NAME, utils.WEIGHTS_NAME, utils.WEIGHTS_INDEX_NAME)
_ADAPTER_FILES = (utils.ADAPTER_SAFE_WEIGHTS_NAME, utils.ADAPTER_WEIGHTS_NAME)
_ADAPTER_SCALING = ("lora_alpha", "alpha_pattern", "use_rslora")
# Two tokenizers with one vocabulary may still normalise or merge differently.
_TOKENIZER_PROBE = "The QUICK fox's 12345.67 naïve 数学 answers:\n\n\t  def f(x): return x**2  "
# Keys of config.json that saving a model rewrites, and that leave its function alone.
_BOOKKEEPING = {"transformers_version", "_name_or_path", "architectures", "dtype", "torch_dtype", "use_cache"}
# How an error message begins, by the fingerprint that differs.
_CHANGES = {
    "weights": "model.path: the weights are",
    "tokenizer": "model.path: the tokenizer is",
    "template": "model.chat_template: the chat template is",
    "adapter": "model.adapter: the adapter is",
    "critic": "model.critic_path: the critic's weights are",
}


def model_fingerprints(config: ModelConfig, pretrained: Pretrained) -> dict[str, Any]:
    tokenizer = pretrained.tokenizer
    probe = tokenizer.encode(_TOKENIZER_PROBE, add_special_tokens=False)
    fingerprints: dict[str, Any] = {
        "weights": weights_fingerprint(config.path, "model.path"),
        "tokenizer": _digest([tokenizer.get_vocab(), probe]),
        "template": _digest(pretrained.processor.chat_template or tokenizer.chat_template),
        "config": json.loads(Path(str(cached_file(config.path, utils.CONFIG_NAME))).read_bytes()),
    }
    if config.adapter:
        fingerprints["adapter"] = _adapter_fingerprint(config.adapter)
    if config.critic_path:
        fingerprints["critic"] = weights_fingerprint(config.critic_path, "model.critic_path")
    return fingerprints


def refuse_other_model(current: Mapping[str, Any], pretrained: Pretrained, checkpoint: Path, remedy: str) -> None:
    """`current` are the fingerprints of `pretrained`. A checkpoint of format 1 has none to compare them with."""
    stored = read_state(checkpoint).get("model_fingerprints")
    if stored and (change := _first_change(current, stored, pretrained)):
        raise UserError(f"{change} not what {checkpoint} was trained with; {remedy}")


def _first_change(current: Mapping[str, Any], stored: Mapping[str, Any], pretrained: Pretrained) -> str | None:
    for name, change in _CHANGES.items():
        if name in current and current[name] != stored.get(name):
            return change
    # The file is kept whole, so that one version of transformers fills in the defaults of both.
    before = _settings(pretrained, stored["config"])
    now = _settings(pretrained, current["config"])
    for key in sorted(before.keys() | now.keys()):
        if before.get(key) != now.get(key):
            return f"model.path: '{key}' in config.json is"
    return None


def _settings(pretrained: Pretrained, written: dict[str, Any]) -> dict[str, Any]:
    return _without_bookkeeping(type(pretrained.whole_config).from_dict(copy.deepcopy(written)).to_dict())


def _without_bookkeeping(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return json.dumps(settings, default=str)  # so that a tuple equals a list, and NaN itself
    return {key: _without_bookkeeping(value) for key, value in settings.items() if key not in _BOOKKEEPING}


def weights_fingerprint(path: str, key: str, names: tuple[str, ...] = _MODEL_FILES) -> str:
    """`path` is a folder or a hub id, and `key` is the setting that names it."""
    tensors: dict[str, Tensor] = {}
    with loading(key, path):
        for file in _weight_files(path, names):
            tensors |= _memory_mapped(file)
    total = sum(tensor.numel() for tensor in tensors.values())
    values_per_tensor = total if total <= SAMPLED_VALUES else max(1, SAMPLED_VALUES // len(tensors))
    return _digest(
        {name: [list(tensor.shape), _checksum(tensor, values_per_tensor)] for name, tensor in tensors.items()}
    )


def _adapter_fingerprint(path: str) -> str:
    with loading("model.adapter", path):
        settings = json.loads(Path(str(cached_file(path, utils.ADAPTER_CONFIG_NAME))).read_bytes())
    scaling = [settings.get(name) or None for name in _ADAPTER_SCALING]
    return _digest([weights_fingerprint(path, "model.adapter", _ADAPTER_FILES), scaling])


def _weight_files(path: str, names: tuple[str, ...]) -> list[str]:
    for name in names:
        if file := optional_file(path, name):
            return utils.hub.get_checkpoint_shard_files(path, file)[0] if name.endswith(".json") else [file]
    return []  # loading the model will say what is missing


def _memory_mapped(file: str) -> dict[str, Tensor]:
    """The file's tensors, mapped into memory, so that only the values that are used get read."""
    try:
        if file.endswith(".safetensors"):
            return load_file(file)
        stored = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except (SafetensorError, RuntimeError) as error:
        raise OSError(f"{Path(file).name}: {first_line(error)}") from error
    return {name: value for name, value in stored.items() if isinstance(value, Tensor)}


def _checksum(tensor: Tensor, limit: int) -> int:
    """Of all values if there are at most `limit`, and otherwise of evenly spaced blocks that have that many."""
    values = tensor.detach().flatten()
    if len(values) <= limit:
        blocks = list(values.split(_BLOCK_VALUES * 32))
    else:
        length = min(limit, _BLOCK_VALUES)
        count = limit // length
        starts = [(len(values) - length) * index // max(1, count - 1) for index in range(count)]
        blocks = [values[start : start + length] for start in starts]
    checksum = 0
    for block in blocks:
        # In fp32, as training loads them, so that a copy in a wider type counts as the same.
        loaded = block.float() if block.is_floating_point() else block
        checksum = zlib.crc32(loaded.contiguous().numpy().data, checksum)
    return checksum


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
