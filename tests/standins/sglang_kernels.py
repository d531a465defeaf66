"""What SGLang's wheel needs to run on a CPU. Attention and sampling are SGLang's own PyTorch paths.

Its kernel package exists for CUDA only. Here any name in it can be imported, and raises if it is called.
"""

import importlib.machinery
import os
import sys
import types

import torch

# Looked up when the Qwen-VL code is imported, which would otherwise fail to register without a word.
_LOOKED_UP = (
    "fused_qk_gemma_rmsnorm_cpu",
    "fused_qk_gemma_rmsnorm_with_gate_cpu",
    "fused_qkvzba_split_reshape_cat_contiguous_cpu",
    "fused_sigmoid_mul_cpu",
)


def _absent(name):
    def kernel(*_, **__):
        raise NotImplementedError(f"{name} has no stand-in")

    return kernel


class _Kernels(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _absent(f"{self.__name__}.{name}")


class _Importer:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] == "sgl_kernel" and name != "sgl_kernel.scalar_type":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Kernels(spec.name)

    def exec_module(self, module):
        pass


def _hash(seeds, positions, columns):
    """A uint32 for each (seed, position, column). Seeded sampling needs no more; the real kernel's bits differ."""
    generators = (
        torch.Generator().manual_seed(hash(pair) % 2**63)
        for pair in zip(seeds.tolist(), positions.tolist(), strict=True)
    )
    return torch.stack([torch.randint(2**32, (len(columns),), generator=g) for g in generators]).to(torch.uint32)


def before_import():
    os.environ.update(SGLANG_USE_CPU_ENGINE="1", TORCH_COMPILE_DISABLE="1")
    if torch.__version__ < "2.14":  # the wheel's Rust code misreads an older torch's tensors
        os.environ["SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND"] = "python"
    sys.modules["vllm"] = None  # users cannot have both, and SGLang would import it
    sys.meta_path.insert(0, _Importer())
    torch.ops.sgl_kernel.murmur_hash32_cpu = types.SimpleNamespace(default=_hash)
    for name in _LOOKED_UP:
        setattr(torch.ops.sgl_kernel, name, _absent(name))
    torch.cuda.synchronize = lambda *_, **__: None  # called on going to sleep, by any CUDA build of torch


def after_import():
    pass
