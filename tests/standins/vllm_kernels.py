"""PyTorch in place of the compiled CPU kernels that vLLM's wheel lacks: paged attention, the batch's bookkeeping and
the random draw. Scheduler, caches, models, weight loaders and processors stay vLLM's own. The names are private to
the vLLM release in tests/engines.txt. There is nothing here for experts, ALiBi, soft caps or sinks.
"""

import os

import torch
from torch.nn.functional import scaled_dot_product_attention

_KERNELS = []


def kernel(function):
    _KERNELS.append(function)
    return function


def _spans(requests, starts):
    """Each request of the batch, with where its tokens begin and end."""
    edges = starts.tolist()
    return zip(requests.tolist(), edges, edges[1:], strict=False)


@kernel
def cpu_attn_get_scheduler_metadata(**_):
    return None


@kernel
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, isa, **_):
    (rows,) = (slots >= 0).nonzero(as_tuple=True)
    size = key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):  # [blocks, heads, block size, dim]
        cache[slots[rows] // size, :, slots[rows] % size] = new[rows]


@kernel
def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, sliding_window, block_table, **rest
):
    assert rest["causal"] and rest["alibi_slopes"] is None and not rest["softcap"] and rest["s_aux"] is None
    counts = query_start_loc[: len(seq_lens) + 1].diff()
    for count in set(counts.tolist()) - {0}:  # requests with equally many queries go together
        (members,) = (counts == count).nonzero(as_tuple=True)
        longest = int(seq_lens[members].max())
        blocks = block_table[members, : -(-longest // key_cache.shape[2])].long()
        filled = (torch.arange(longest) < seq_lens[members, None])[:, None, :, None]  # the rest may hold anything
        keys, values = (
            cache[blocks].transpose(1, 2).flatten(2, 3)[:, :, :longest].where(filled, 0)
            for cache in (key_cache, value_cache)
        )
        rows = query_start_loc[members, None].long() + torch.arange(count)
        distance = (seq_lens[members, None] - count + torch.arange(count))[:, :, None] - torch.arange(longest)
        mask = (distance >= 0) & (distance < (sliding_window if sliding_window > 0 else longest))
        output[rows] = scaled_dot_product_attention(
            query[rows].transpose(1, 2), keys, values, mask[:, None], scale=scale, enable_gqa=True
        ).transpose(1, 2)


@kernel
def gather_block_table_cpu(table, out, requests, block_counts, rows):
    for row, request in enumerate(requests.tolist()):
        out[row, : block_counts[request]] = table[request, : block_counts[request]]


@kernel
def compute_slot_mapping_cpu(table, slots, requests, starts, positions, size, enabled, padding):
    slots.fill_(padding)
    for request, begin, end in _spans(requests, starts) if enabled else ():
        own = positions[begin:end]
        slots[begin:end] = table[request, own // size].long() * size + own % size


@kernel
def prepare_prefill_inputs_cpu(ids, upcoming, requests, starts, tokens, prompt_lengths, computed):
    for request, begin, end in _spans(requests, starts):
        first, length = int(computed[request]), int(prompt_lengths[request])
        if first < length:
            ids[begin:end] = tokens[request, first : first + end - begin]
            for ahead, place in enumerate(range(first + end - begin, first + end - begin + len(upcoming))):
                upcoming[ahead, request] = tokens[request, place] if place < length else 0


@kernel
def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for row, (request, begin, end) in enumerate(_spans(requests, starts)):
        lengths[row] = computed[request] + end - begin
        positions[begin:end] = torch.arange(end - begin) + computed[request]


@kernel
def prepare_mrope_positions_cpu(positions, prompt_positions, offsets, requests, starts, prompt_lengths, computed):
    axes = len(positions)
    for request, begin, end in _spans(requests, starts):
        first = int(computed[request])
        known = min(end - begin, max(int(prompt_lengths[request]) - first, 0))
        positions[:, begin:end] = torch.arange(first, first + end - begin) + offsets[request]
        own = prompt_positions[request * axes : (request + 1) * axes]
        positions[:, begin : begin + known] = own[:, first : first + known]


@kernel
def combine_sampled_and_draft_tokens_cpu(ids, requests, last, starts, lengths, prompt_lengths, drafts, _, logits, new):
    assert logits == len(requests) and new == 1
    ends = starts[1 : len(requests) + 1].long() - 1
    decoding = lengths[: len(requests)] > prompt_lengths[requests]
    ids[ends[decoding]] = last.view(-1)[requests[decoding]].to(ids.dtype)
    return ends


@kernel
def post_update_cpu(requests, computed, last, counts, sampled, sampled_counts, rejected, starts, tokens, totals):
    for row, request in enumerate(requests.tolist()):
        if request < 0:
            continue
        for token in sampled[row, : sampled_counts[row]].tolist():
            last[request] = tokens[request, totals[request]] = token
            totals[request] += 1
            if counts is not None:
                counts[request, token] += 1
        computed[request] += (0 if starts is None else starts[row + 1] - starts[row]) - rejected[row]


@kernel
def gumbel_sample_cpu(logits, requests, temperatures, seeds, positions, apply_temperature, drafting, use_fp64):
    tokens = logits.argmax(-1)
    for row, request in enumerate(requests.tolist()):
        if temperature := float(temperatures[request]):
            generator = torch.Generator().manual_seed(hash((int(seeds[request]), int(positions[row]))) % 2**63)
            tempered = logits[row].float() / (temperature if apply_temperature else 1)
            cumulative = tempered.softmax(-1).cumsum(-1, dtype=torch.float64)
            point = torch.rand((), generator=generator, dtype=torch.float64) * cumulative[-1]
            tokens[row] = torch.searchsorted(cumulative, point, right=True)
    return tokens


def before_import():
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"


def after_import():
    from unittest import mock

    from vllm import _cpu_ops, triton_utils
    from vllm.platforms.cpu import CpuPlatform

    triton_utils.HAS_TRITON = False  # it is installed with torch, and has no device to run on
    check = CpuPlatform.check_and_update_config

    def check_without_triton(config):  # on x86 it insists on a Triton for CPUs, which its Arm runner does not use
        with mock.patch.object(triton_utils, "HAS_TRITON", True):
            check(config)

    CpuPlatform.uses_standalone_cpu_model_runner = staticmethod(lambda: True)
    CpuPlatform.check_and_update_config = staticmethod(check_without_triton)
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    for function in _KERNELS:
        assert hasattr(_cpu_ops, function.__name__), function.__name__
        setattr(_cpu_ops, function.__name__, function)

    from vllm.model_executor.layers import utils
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
    from vllm.v1.sample.ops import topk_topp_sampler as sampler

    utils.check_cpu_sgl_kernel = lambda *_: False
    RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
    sampler.apply_top_k_top_p_cpu = lambda *given: sampler.apply_top_k_top_p_pytorch(*given, allow_cpu_sync=True)
