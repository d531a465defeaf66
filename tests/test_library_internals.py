"""The private names of torch, DeepSpeed, vLLM and SGLang that we use still exist. A failure names the one that moved.

The last three take long to import, so their source is read instead. Their behaviour is tested with the strategies
and the engines.
"""

import ast
import functools
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import lightrft_like
from lightrft_like import torch_internals
from lightrft_like.distributed import require_process_group

# our module: {the library's file: the names that it has to define}
USES = {
    "strategies/deepspeed_internals.py": {
        "deepspeed/ops/__init__.py": ["__compatible_ops__"],
        "deepspeed/runtime/zero/partition_parameters.py": ["ds_tensor", "ds_numel"],
        "deepspeed/runtime/zero/stage3.py": [
            "fp32_partitioned_groups_flat",
            "fp16_partitioned_groups_flat",
            "overflow",
        ],
        "deepspeed/runtime/zero/stage_1_and_2.py": ["_relink_hp_params_optimizer_state", "overflow"],
    },
    "engines/vllm/internals.py": {
        "vllm/entrypoints/llm.py": ["renderer", "llm_engine"],
        "vllm/renderers/base.py": ["render_cmpl", "default_cmpl_tok_params"],
        "vllm/sampling_params.py": ["RequestOutputKind", "FINAL_ONLY"],
        "vllm/v1/engine/llm_engine.py": ["engine_core"],
        "vllm/v1/engine/core_client.py": ["shutdown"],
    },
    "engines/sglang/internals.py": {
        "sglang/srt/entrypoints/engine.py": ["loop", "tokenizer_manager"],
        "sglang/srt/managers/io_struct.py": [
            "GenerateReqInput",
            "return_prompt_token_ids",
            "UpdateWeightsFromTensorReqInput",
            "serialized_named_tensors",
        ],
        "sglang/srt/managers/tokenizer_control_mixin.py": ["update_weights_from_tensor", "flush_cache", "timeout_s"],
        "sglang/srt/managers/tokenizer_manager.py": ["generate_request"],
        "sglang/srt/models/registry.py": ["ModelRegistry", "get_supported_archs"],
    },
}


@functools.cache
def defined_names(path):
    """Functions, classes, arguments, and whatever is assigned to, also as an attribute or under a constant key."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
            case ast.arg(arg=name) | ast.Name(id=name, ctx=ast.Store()) | ast.Attribute(attr=name, ctx=ast.Store()):
                names.add(name)
            case ast.Subscript(slice=ast.Constant(value=name), ctx=ast.Store()):
                names.add(name)
    return names


@pytest.mark.parametrize(
    ("ours", "theirs", "name"),
    [(ours, theirs, name) for ours, files in USES.items() for theirs, names in files.items() for name in names],
)
def test_the_library_still_defines(ours, theirs, name):
    assert name in Path(lightrft_like.__file__).parent.joinpath(ours).read_text(), f"{ours} no longer uses {name}"
    library = theirs.partition("/")[0]
    spec = find_spec(library)
    if spec is None:
        pytest.skip(f"{library} is not installed")
    path = Path(spec.origin).parents[1] / theirs
    assert path.is_file() and name in defined_names(path), f"{theirs} has no {name}; update {ours}"


def test_torch_cpu_is_amx_tile_supported():
    assert isinstance(torch_internals.cpu_has_amx(), bool)


def test_torch_module_non_persistent_buffers_set():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2, affine=False))
    model[0].register_buffer("scratch", torch.zeros(1), persistent=False)
    assert torch_internals.persistent_buffer_names(model) == list(model.state_dict())


def test_torch_dtensor_spec():
    require_process_group(torch.device("cpu"))
    parameter = distribute_tensor(torch.zeros(4, 2), init_device_mesh("cpu", (1,)), [Shard(0)])
    shard = torch.ones(4, 2)
    wrapped = torch_internals.dtensor_like(parameter, shard)
    assert wrapped.placements == parameter.placements
    assert wrapped.to_local().data_ptr() == shard.data_ptr()
