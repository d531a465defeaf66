"""The CPU kernels against torch in fp64, on awkward sizes and any number of threads."""

import math
import os
import subprocess
import sys

import pytest
import tiny
import torch
from helpers import actor_of, engine_of, flat, gradient, random_groups, relative_error
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import gelu, rms_norm, scaled_dot_product_attention, silu

from lightrft_like import kernels
from lightrft_like.data.types import Group
from lightrft_like.engines.base import Request
from lightrft_like.kernels import cpu

pytestmark = pytest.mark.skipif(not cpu.ENABLED, reason="the kernels are for x86 Linux")
THREADS, DIMS = st.integers(1, 3), st.sampled_from([16, 48, 256])


@pytest.fixture(autouse=True, scope="module")
def threads_restored():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def start(threads):
    torch.manual_seed(0)
    torch.set_num_threads(threads)


def assert_same_with_gradients(ours, stock, *inputs, tolerance=2e-5):
    results = []
    for function, dtype in ((ours, torch.float32), (stock, torch.float64)):
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in inputs]
        output = function(*leaves)
        upstream = torch.linspace(0, 9 * output.numel(), output.numel()).sin().view(output.shape).to(dtype)
        results.append([own.double() for own in (output, *torch.autograd.grad(output, leaves, upstream))])
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@given(st.integers(0, 20), st.integers(1, 70), st.integers(1, 70), THREADS)
def test_a_projection_is_the_product(rows, inputs, outputs, threads):
    start(threads)
    states, weight = torch.randn(1, inputs, rows).mT, torch.randn(inputs, outputs).T
    found = cpu.products.PackedLinear(weight)(states)
    torch.testing.assert_close(found.double(), states.double() @ weight.double().T, atol=1e-4, rtol=0)


@settings(max_examples=30)
@given(st.integers(0, 9), DIMS, THREADS)
def test_norms_and_activations(rows, width, threads):
    start(threads)
    states, other, ours = torch.randn(2, width, rows).mT * 3, torch.randn(2, rows, width), cpu.rowwise
    norms = (lambda x, w: ours.RmsNorm.run(x, w, 1e-2)), (lambda x, w: rms_norm(x, [width], w, 1e-2))
    assert_same_with_gradients(*norms, states, torch.randn(width))
    assert_same_with_gradients(
        lambda x, y: ours.Activation.run(ours.SILU, x, y), lambda x, y: silu(x) * y, states, other
    )
    assert_same_with_gradients(
        lambda x: ours.Activation.run(ours.GELU, x, None), lambda x: gelu(x, approximate="tanh"), states
    )


def test_activations_hold_far_from_zero_and_keep_a_nan():
    ours, sizes = cpu.rowwise, torch.logspace(-8, 6, 800)
    states = torch.cat([sizes, -sizes])
    assert_same_with_gradients(lambda x: ours.Activation.run(ours.SILU, x, None), silu, states, tolerance=2e-6)
    assert_same_with_gradients(
        lambda x: ours.Activation.run(ours.GELU, x, None), lambda x: gelu(x, approximate="tanh"), states
    )
    assert ours.Activation.run(ours.SILU, torch.full((16,), math.nan), None).isnan().all()


def allowed(groups):
    """[tokens, tokens], from the definition: a token sees its prompt and its own response, up to itself."""
    labels = [(g, s) for g, group in enumerate(groups) for s, length in enumerate(group) for _ in range(length)]
    group, segment = torch.tensor(labels).T
    return ((group[:, None] == group) & ((segment[:, None] == segment) | (segment == 0))).tril()


LENGTHS = st.integers(1, 9) | st.sampled_from([95, 96, 97, 200])


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.lists(LENGTHS, min_size=1, max_size=3), st.booleans()), min_size=1, max_size=2),
    st.integers(1, 3), st.sampled_from([1, 3, 7, 17]), DIMS, THREADS,
)  # fmt: skip
def test_attention_over_a_row_is_masked_attention(row, heads, group, dim, threads):
    start(threads)
    groups, absent = [own for own, _ in row], [(own[0] - 1) * kept for own, kept in row]
    present = flat(torch.arange(sum(own)) >= missing for own, missing in zip(groups, absent, strict=True))
    mask, table, scale = allowed(groups)[present], cpu.attention.row_spans(groups, absent), 2 / dim**0.5
    assert_same_with_gradients(
        lambda *inputs: cpu.attention.RowAttention.apply(*inputs, table, scale),
        lambda *inputs: scaled_dot_product_attention(*inputs, mask, scale=scale, enable_gqa=True).transpose(1, 2),
        torch.randn(1, heads * group, len(mask), dim),
        *torch.randn(2, 1, len(present), heads, dim).transpose(2, 3),
        tolerance=2e-4,
    )


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 2), LENGTHS), min_size=1, max_size=9), st.integers(1, 7), DIMS, THREADS)
def test_decoding_reads_only_a_rows_spans_and_writes_only_its_new_token(rows, group, dim, threads):
    start(threads)
    lengths, count = [1, 130, 7], len(rows)
    prompts, responses = torch.full((2, 3, 2, 130, dim), math.nan), torch.full((2, count, 2, 200, dim), math.nan)
    for store, filled in ((prompts, lengths), (responses, [length - 1 for _, length in rows])):
        for slot, length in enumerate(filled):
            store[:, slot, :, :length].normal_()
    query, new, after = torch.randn(1, 2 * group, count, dim), torch.randn(2, 1, 2, count, dim), responses.clone()
    table = torch.tensor([(row, s * 2 * 130, lengths[s], row * 2 * 200, n) for row, (s, n) in enumerate(rows)])
    found = cpu.attention.decode(query, *new, table[torch.randperm(count)], list(prompts), list(responses), 0.1)
    for row, (slot, length) in enumerate(rows):
        after[:, row, :, length - 1] = new[:, 0, :, row]
        seen = torch.cat([prompts[:, slot, :, : lengths[slot]], after[:, row, :, :length]], 2)
        expected = scaled_dot_product_attention(query[0, :, [row]], *seen, scale=0.1, enable_gqa=True)
        torch.testing.assert_close(found[0, row], expected[:, 0], atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(responses, after, atol=0, rtol=0, equal_nan=True)


def test_attention_keeps_a_nan_and_bears_huge_scores():
    query, table = torch.randn(1, 1, 200, 16) * 1e4, cpu.attention.row_spans([[200]], [0])
    found = cpu.attention.RowAttention.apply(query, query, query, table, 1.0)
    torch.testing.assert_close(found[:, :, 0], scaled_dot_product_attention(*[query] * 3, is_causal=True, scale=1.0)[0])
    keys = query.index_fill(2, torch.tensor([0]), math.nan)
    assert cpu.attention.RowAttention.apply(query, keys, query, table, 1.0).isnan().all()


def test_a_rollout_and_its_gradient_are_the_same_without_the_kernels(tmp_path, monkeypatch):
    path = tiny.save_text_model(
        tmp_path, random=False, hidden_size=256, intermediate_size=256, head_dim=32, attention_bias=True
    )
    prompts, results, used = [group.prompt for group in random_groups([(3, []), (120, [])])], [], set()
    owners = {
        "decode": cpu.attention,
        "row_spans": cpu.attention,
        "PackedLinear": cpu.products,
        "_norm": cpu.rowwise,
        "_activate": cpu.rowwise,
    }
    for name, owner in owners.items():
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, name=name, real=real: used.add(name) or real(*given))
    for available in (True, False):
        monkeypatch.setattr(cpu, "ENABLED", available)
        start(2)
        used.clear()
        engine, learner = engine_of(
            path, tiny.randomise(actor_of(path), scale=0.05), max_new_tokens=20, stop=["a", "e"]
        )
        with engine.awake(learner):
            sampled = engine.generate([Request(p, [(i, m) for m in range(7)], 1.0) for i, p in enumerate(prompts)])
        learner.backward(learner([Group(*pair) for pair in zip(prompts, sampled, strict=True)])[0].sum())
        results.append((flat(r.sampler_logprobs for own in sampled for r in own), gradient(learner.module)))
        assert len(used) == (len(owners) if available else 0)
    assert all(relative_error(*pair) < 1e-4 for pair in zip(*results, strict=True))


def test_kernels_run_where_no_folder_can_be_written():
    code = (
        "import torch, lightrft_like.kernels as k; print(k.rms_norm(torch.ones(16), torch.ones(16), 3.0, None).sum())"
    )
    # With this as the only place to look, and no such folder named, Numba finds none.
    environment = os.environ | {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": ""}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "tensor(8.)\n"


def test_the_environment_switches_the_kernels_off_and_numba_is_not_imported():
    code = (
        "import sys, torch; from lightrft_like import kernels; x = torch.ones(1, 1, 1, 16);"
        "print(kernels.attention_name(x), round(kernels.gated_silu(x, x).sum().item(), 2), 'numba' in sys.modules)"
    )
    environment = os.environ | {"LIGHTRFT_CPU_KERNELS": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "PyTorch 11.7 False\n"
    assert kernels.attention_name(torch.ones(1, 1, 1, 16)) == "ours for x86"


def test_a_request_cannot_outgrow_the_cache(llama):
    engine, learner = engine_of(llama, max_new_tokens=4)
    with engine.awake(learner):
        (rollouts,) = engine.generate([Request(random_groups([(3, [])])[0].prompt, [(0,), (1,)], 1.0, limit=30)])
    assert [len(rollout.ids) for rollout in rollouts] == [4, 4]


def test_what_a_kernel_cannot_do_is_refused():
    states, weight = torch.randn(2, 16, requires_grad=True), torch.ones(16)
    (first,) = torch.autograd.grad(cpu.rowwise.RmsNorm.run(states, weight, 1.0).exp().sum(), states, create_graph=True)
    with pytest.raises(RuntimeError, match="twice"):
        first.sum().backward()
    weight.untyped_storage().resize_(0)
    with pytest.raises(AssertionError):
        cpu.rowwise.RmsNorm.run(states, weight, 1.0)
