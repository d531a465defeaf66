"""The operations that have several implementations, and the one place that chooses among them.

- `cpu/`: Numba kernels, for fp32 on x86 Linux. `LIGHTRFT_CPU_KERNELS=0` switches them off.
- `cuda/`: kernels for NVIDIA GPUs.
- `pytorch/`: ordinary torch code, which serves every other case.

To add a kernel, put it in one of these packages and give it a branch in its operation below. Callers do not change.
"""

from collections.abc import Callable, Sequence
from types import ModuleType

import torch
from torch import Tensor

from lightrft_like.kernels import cpu
from lightrft_like.kernels.cuda import flash
from lightrft_like.kernels.pytorch import softmax as torch_softmax
from lightrft_like.kernels.pytorch.decode_attention import TorchDecodeAttention
from lightrft_like.kernels.pytorch.gated_silu import GatedSilu
from lightrft_like.kernels.pytorch.row_attention import TorchRowAttention
from lightrft_like.kernels.types import AttentionCall, DecodeBatch, HeadShape, KeyValuePair, MaskRule

StockForward = Callable[[Tensor], Tensor]  # a module's own forward pass, for the inputs that no kernel takes


def has_rms_norm(device: torch.device) -> bool:
    """Whether `rms_norm` can be faster than the stock module on this device."""
    return device.type == "cuda" or cpu.runs_on(device, torch.float32)


def rms_norm(states: Tensor, weight: Tensor, epsilon: float, stock: StockForward) -> Tensor:
    """Normalises `states` [..., width], and scales them by `weight` [width]."""
    if states.is_cuda and states.dtype == weight.dtype:
        return torch.nn.functional.rms_norm(states, weight.shape, weight, epsilon).to(states.dtype)
    if cpu.accepts(states, weight):
        return cpu.rowwise.RmsNorm.run(states, weight, epsilon)
    return stock(states)


def has_gelu(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `gelu` can be faster than the stock module on this device."""
    return cpu.runs_on(device, dtype)


def gelu(states: Tensor, stock: StockForward) -> Tensor:
    """GELU in its tanh approximation, on `states` [..., width]."""
    if cpu.accepts(states):
        return cpu.rowwise.Activation.run(cpu.rowwise.GELU, states, None)
    return stock(states)


def gated_silu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, both [..., width]. Only the two inputs are saved for the backward pass."""
    if cpu.accepts(gate, up):
        return cpu.rowwise.Activation.run(cpu.rowwise.SILU, gate, up)
    return GatedSilu.run(gate, up)


def has_packed_linear(device: torch.device, dtype: torch.dtype) -> bool:
    return cpu.runs_on(device, dtype)


def packed_linear(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """Returns `states -> states @ weight.T`, fast for few rows, and without a gradient. Needs `has_packed_linear`.

    `weight` [outputs, inputs] is copied, so the function does not see later changes to it.
    """
    return cpu.products.PackedLinear(weight)


def softmax_for(projected: Tensor, shape: HeadShape) -> ModuleType:
    """The module whose `summary` and `gradient` process one tile of the head, `projected` [tokens, tile width].

    `pytorch/softmax.py` documents the two functions.
    """
    if cpu.accepts(projected) and not shape.softcap:
        return cpu.softmax
    return torch_softmax


class RowAttention:
    """Attention over one row of [prompt][response]...[response] groups, for training and prefill.

    A token sees its prompt and its own response. One object serves all layers of a pass, which share its tables.
    """

    def __init__(self, groups: list[list[int]], cached_lengths: list[int]) -> None:
        """Each group is its prompt's length, followed by the lengths of its responses.

        `cached_lengths` counts, per group, the prompt's first tokens that have keys and values but no queries.
        """
        self._groups = groups
        self._cached_lengths = cached_lengths
        self._torch = TorchRowAttention(groups, cached_lengths)
        self._flash_sequences: flash.VarlenSequences | None = None
        self._cpu_spans: Tensor | None = None

    def __call__(
        self, call: AttentionCall, keys: Tensor, values: Tensor, prompt_rules: Sequence[MaskRule | None]
    ) -> Tensor:
        """Returns [1, queries, heads, dim].

        `keys` and `values` are [1, key heads, cached + queries, dim]. `prompt_rules` has, per group, the mask within
        its prompt, or None to use the call's mask there too.
        """
        # Under autocast, rotary embeddings leave queries and keys in fp32 and values in bf16.
        queries = call.query.to(values.dtype)
        keys = keys.to(values.dtype)
        if call.is_plain_causal and all(rule is None or rule.is_causal for rule in prompt_rules):
            flash_kernel = None if any(self._cached_lengths) else flash.kernel_for(queries, values)
            if flash_kernel is not None:
                if self._flash_sequences is None:
                    self._flash_sequences = flash.VarlenSequences.of(self._groups, values.device)
                return self._flash_sequences.attend(flash_kernel, queries, keys, values, call.scale)
            if cpu.accepts_heads(call.query, call.key, call.value):
                if self._cpu_spans is None:
                    self._cpu_spans = cpu.attention.row_spans(self._groups, self._cached_lengths)
                return cpu.attention.RowAttention.apply(queries, keys, values, self._cpu_spans, call.scale)
        return self._torch(call, queries, keys, values, prompt_rules)


def attention_name(heads: Tensor) -> str:
    """What `RowAttention` runs for a causal mask on tensors like `heads` [1, heads, tokens, dim]. For `doctor`."""
    flash_kernel = flash.kernel_for(heads, heads)
    if flash_kernel is not None:
        return "PyTorch's varlen" if flash_kernel is flash.torch_varlen else "flash-attn"
    return "ours for x86" if cpu.accepts_heads(heads, heads, heads) else "PyTorch"


class DecodeAttention:
    """Attention for one new token per sequence, over the KV cache. One object serves all layers of a decode step."""

    def __init__(self, batch: DecodeBatch) -> None:
        self._batch = batch
        self._torch = TorchDecodeAttention(batch)
        self._cpu_spans: dict[int, Tensor] = {}  # by the number of key heads, which may differ between layers

    def __call__(self, call: AttentionCall, prompts: KeyValuePair, responses: KeyValuePair) -> Tensor:
        """Appends the call's keys and values to `responses`, and returns [1, sequences, heads, dim].

        `prompts` and `responses` are one layer's KV cache, each tensor [slots, key heads, capacity, dim].
        """
        if not (call.is_plain_causal and cpu.accepts_heads(call.query, call.key, call.value)):
            return self._torch(call, prompts, responses)
        key_heads = call.key.shape[1]
        if key_heads not in self._cpu_spans:
            self._cpu_spans[key_heads] = cpu.attention.decode_spans(self._batch, prompts[0], responses[0])
        spans = self._cpu_spans[key_heads]
        return cpu.attention.decode(call.query, call.key, call.value, spans, prompts, responses, call.scale)


def key_cache_dtype(values: Tensor) -> torch.dtype:
    """The dtype in which `DecodeAttention` wants the keys that go with these values.

    Attention scores need fp32, since bf16 is too coarse for large ones. Only a GPU multiplies bf16 tensors into fp32.
    """
    return values.dtype if values.is_cuda else torch.float32
