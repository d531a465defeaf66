"""What is done only for speed gives the stock result. The logic of the GPU's paths runs here on the CPU."""

import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from helpers import (
    actor_of,
    dataset_of,
    engine_of,
    flat,
    gradient,
    random_groups,
    relative_error,
    stock_logprobs,
    stock_model,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from lightrft_like import kernels
from lightrft_like.data.types import Group, Prompt
from lightrft_like.engines import sampling
from lightrft_like.engines.base import Request
from lightrft_like.engines.native import engine as native
from lightrft_like.engines.native.cuda_graphs import GraphRecorder
from lightrft_like.kernels.cuda import flash
from lightrft_like.kernels.pytorch import decode_attention
from lightrft_like.models import fused, probe
from lightrft_like.models.batching import Packer
from lightrft_like.models.gradient_checkpointing import checkpoint_layers
from lightrft_like.strategies import InitialWeights, base

PROMPTS = [group.prompt for group in random_groups([(3, []), (8, []), (1, []), (17, []), (5, [])])]


def varlen(query, key, value, query_edges, key_edges, longest_query, longest_key, softmax_scale, causal, aligned=1):
    """The documented arithmetic of a kernel that needs a GPU."""
    sizes, outputs = (query_edges.diff().tolist(), key_edges.diff().tolist()), []
    assert (longest_query, longest_key, causal) == (max(sizes[0]), max(sizes[1]), True)
    for q, k, v in zip(query.split(sizes[0]), key.split(sizes[1]), value.split(sizes[1]), strict=True):
        mask = torch.ones(len(q), len(k)).tril(aligned * (len(k) - len(q))).bool()
        heads = (tensor.transpose(0, 1) for tensor in (q, k, v))
        attend = torch.nn.functional.scaled_dot_product_attention
        outputs.append(attend(*heads, mask, scale=softmax_scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)


def test_the_sequences_given_to_a_varlen_kernel_are_those_of_shared_attention(llama, monkeypatch):
    actor, groups, calls = actor_of(llama), random_groups([(5, [4, 1, 7]), (3, [2])]), []
    expected = actor(groups)[0]
    monkeypatch.setattr(flash, "kernel_for", lambda *_: calls.append(1) or varlen)
    torch.testing.assert_close(actor(groups)[0], expected, atol=1e-5, rtol=1e-5)
    assert len(calls) == 2


def test_a_kernel_is_refused_if_it_aligns_its_mask_otherwise_or_cannot_run():
    cpu = torch.device("cpu")
    assert flash.fault_of(varlen, cpu, 4, 2, 16) is None
    assert "differs" in flash.fault_of(lambda *given, **named: varlen(*given, **named, aligned=0), cpu, 4, 2, 16)
    assert "_flash_attention_forward" in flash.fault_of(flash.torch_varlen, cpu, 4, 2, 16)


def test_torch_accepts_the_calls_that_only_a_gpu_can_run():
    query, key = (torch.empty(1, heads, 9, 64, dtype=torch.bfloat16, device="meta") for heads in (4, 2))
    spans = flash.VarlenSequences.of([[3, 2, 4]], query.device)
    output = spans.attend(flash.torch_varlen, query.requires_grad_(), key, key, 0.125)
    assert output.shape == (1, 9, 4, 64) and output.requires_grad
    with FakeTensorMode():
        keys = torch.empty(2, 9, 64, dtype=torch.bfloat16, device="cuda")
        assert decode_attention._fp32_scores(keys, keys).dtype == torch.float32


@pytest.mark.parametrize("cpu_kernels", [True, False])
def test_only_modules_that_compute_the_known_thing_are_fused(cpu_kernels, monkeypatch):
    monkeypatch.setattr(kernels.cpu, "ENABLED", cpu_kernels)

    class Shifted(LlamaRMSNorm):
        def forward(self, states):
            return super().forward(states) / self.weight * (1 + self.weight)

    class Clamped(LlamaMLP):
        def forward(self, states):
            return self.down_proj(self.act_fn(self.gate_proj(states).clamp(max=70)) * self.up_proj(states))

    silu, gelu = (transformers.LlamaConfig(**tiny._SIZES, hidden_act=name) for name in ("silu", "gelu"))
    parts = torch.nn.Sequential(LlamaRMSNorm(32), LlamaMLP(silu), Shifted(32), Clamped(silu), LlamaMLP(gelu))
    parts.extend(ACT2FN[name] for name in ("gelu_pytorch_tanh", "gelu_new", "gelu", "quick_gelu", "gelu_10"))
    fused.fuse(parts, torch.device("cpu"), torch.float32)
    # Without kernels, only the gated MLP gains: it saves less for the backward pass.
    assert [index for index, part in enumerate(parts) if "forward" in vars(part)] == (
        [0, 1, 5, 6] if cpu_kernels else [1]
    )


@given(st.lists(st.sampled_from([0.0, 1e-9, 0.3, 1.0]), min_size=1, max_size=400), st.floats(0, 1, exclude_max=True))
def test_the_draw_in_two_levels_is_the_inverse_of_the_cdf(masses, uniform):
    weights = torch.tensor([[*masses, 0.5, 0.0]] * 2)
    uniforms, sampled = torch.full((2, 1), uniform, dtype=torch.float64), torch.tensor([[True], [False]])
    drawn, greedy = sampling._choose_tokens(weights, uniforms, sampled)[:, 0].tolist()
    edges = torch.nn.functional.pad(weights[0].double().cumsum(0) / weights[0].double().sum(), (1, 0))
    assert weights[0, drawn] > 0 and edges[drawn] - 1e-6 <= uniform <= edges[drawn + 1] + 1e-6
    assert greedy == weights[1].argmax()


class Tracer(GraphRecorder):
    """Like a CUDA graph, a trace replays operations on fixed tensors, and fails if the host reads one."""

    _host_syncs_refused = staticmethod(nullcontext)

    def __init__(self):
        self.usable, self.recordings, self.replays = True, 0, 0

    def _capture(self, step):
        state, self.recordings = step.args[0], self.recordings + 1
        before = [tensor.clone() for tensor in state]
        graph = make_fx(lambda: step())()
        for tensor, value in zip(state, before, strict=True):  # capturing runs nothing
            tensor.copy_(value)

        def replay():
            self.replays += 1
            graph()

        return replay


def sampled(path, recorder, **settings):
    engine, learner = engine_of(path, max_new_tokens=40, stop=list("abcdef"), **settings)
    engine.recorder = recorder
    requests = [Request(p, [(i, m) for m in range(i + 1)], 0.7 * (i != 1), limit=40 - i) for i, p in enumerate(PROMPTS)]
    with engine.awake(learner):
        return [rollout for own in engine.generate(requests) for rollout in own]


@pytest.mark.parametrize(
    ("name", "settings"),
    [("llama-tied", {}), ("gemma2-softcap", {"cache_gb": 1e-4}), ("gpt2-learned-positions", {"top_p": 0.9})],
)
def test_a_recorded_step_gives_the_same_samples(text_model, name, settings, monkeypatch):
    tracer, expected = Tracer(), sampled(text_model(name), GraphRecorder(torch.device("cpu")), **settings)
    monkeypatch.setattr(kernels.cpu, "ENABLED", False)  # as on a GPU
    found = sampled(text_model(name), tracer, **settings)
    assert tracer.recordings <= 2 and tracer.replays > 30
    assert [r.ids for r in found] == [r.ids for r in expected] and len({len(r.ids) for r in found}) > 4
    torch.testing.assert_close(*(flat(r.sampler_logprobs for r in own) for own in (found, expected)), atol=1e-4, rtol=0)


def test_a_model_that_makes_the_host_wait_decodes_without_a_graph(llama):
    class Refusing(Tracer):
        def _host_syncs_refused(self):
            def refuse(*_):
                raise RuntimeError("called a synchronizing CUDA operation")

            return torch.nn.modules.module.register_module_forward_hook(
                lambda module, *_: refuse() if isinstance(module, LlamaMLP) else None
            )

    recorder = Refusing()
    assert [r.ids for r in sampled(llama, recorder)] == [
        r.ids for r in sampled(llama, GraphRecorder(torch.device("cpu")))
    ]
    assert not recorder.usable and not recorder.recordings


def update_after_sampling(path, prompts, trains, new_tokens=5, **settings):
    """The reference's and the actor's log-probs, the gradient, and the tokens that the update's first layer saw."""
    torch.manual_seed(0)
    engine, learner = engine_of(path, actor_of(path, prompts[:1], **settings), max_new_tokens=new_tokens)
    requests = [Request(p, [(i, m) for m in range(3)], 1.0, trains=trains and i != 1) for i, p in enumerate(prompts)]
    seen, logprobs, reference = [], [], InitialWeights(learner)
    with torch.no_grad():
        for weight in learner.local_weights():
            weight += torch.randn_like(weight) / 20
    with engine.awake(learner):
        groups = [Group(p, own) for p, own in zip(prompts, engine.generate(requests), strict=True)]
    with torch.no_grad(), reference.active():
        logprobs.append(reference(groups)[0])
    learner.module.backbone.decoder.layers[0].register_forward_pre_hook(lambda _, x: seen.append(x[0].shape[1]))
    for part in (slice(2), slice(2, 3)):  # the second piece of a group finds its prompt's graph spent
        logprobs.append(learner([replace(group, rollouts=group.rollouts[part]) for group in groups])[0])
        learner.backward(logprobs[-1] @ torch.linspace(-1, 2, len(logprobs[-1])))
    return flat(logprobs), gradient(learner.module), sum(seen)


def assert_reuse_changes_only_the_work(path, prompts, monkeypatch, **settings):
    monkeypatch.setattr(native, "_MIN_PROMPT_COST_TO_KEEP", 1)
    kept, plain = (update_after_sampling(path, prompts, trains, **settings) for trains in (True, False))
    assert relative_error(kept[0], plain[0]) < 1e-5 and relative_error(kept[1], plain[1]) < 1e-4
    assert plain[2] - kept[2] == sum(len(prompt.ids) - 1 for i, prompt in enumerate(prompts) if i != 1)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("llama-tied", {}), ("llama-tied", {"new_tokens": 1}), ("llama-tied", {"lora_rank": 2}), ("mistral-window", {}),
     ("gpt-oss-sinks", {})],
)  # fmt: skip
def test_a_kept_prefill_gives_the_same_gradient(text_model, name, settings, monkeypatch):
    assert_reuse_changes_only_the_work(text_model(name), PROMPTS, monkeypatch, **settings)


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3", "smolvlm"])
def test_a_kept_prefill_carries_the_gradient_to_the_tower(media_model, name, monkeypatch):
    rows = [{"prompt": "What?", "image": Image.effect_noise((24, 16), 80 + i).convert("RGB")} for i in range(3)]
    dataset = dataset_of(media_model(name), rows)
    assert_reuse_changes_only_the_work(media_model(name), [dataset.group(i).prompt for i in range(3)], monkeypatch)


def test_a_kept_prefill_ends_with_the_weights_that_made_it(llama):
    (engine, learner), prompts = engine_of(llama, max_new_tokens=2), [Prompt([5 + i] * 500) for i in range(8)]
    prompts = [replace(prompt, ids=prompt.ids + [7] * 100) for prompt in prompts]
    with engine.awake(learner):
        rollouts = engine.generate([Request(prompt, [(0,)], 1.0, trains=True) for prompt in prompts])
    assert len(learner.module.backbone.prefills) == 5  # as many as fit in two passes
    learner.backward(learner([Group(prompts[0], rollouts[0])])[0].sum())
    learner.step(0.1)
    stock = stock_model(llama)
    stock.load_state_dict(learner.module.backbone.model.state_dict())
    expected = stock_logprobs(stock, prompts[1].ids, rollouts[1][0].ids)
    torch.testing.assert_close(learner([Group(prompts[1], rollouts[1])])[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "cache_gb"), [("llama-tied", None), ("gemma2-softcap", None), ("llama-tied", 2e-5)])
def test_a_later_turn_runs_only_its_new_tokens(text_model, name, cache_gb):
    (engine, learner), widths = engine_of(text_model(name), max_new_tokens=40, cache_gb=cache_gb), []
    learner.module.backbone.layers[0].register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    stock, requests = stock_model(text_model(name)), [Request(PROMPTS[3], [(0,), (1,), (2,)], 1.0, limit=4)]
    with engine.awake(learner):
        for limit, observation in ((1, [9, 8, 7]), (5, []), (3, [6]), (1, [])):
            engine.submit(requests)
            done = {}
            while len(done) < len(requests):
                done |= engine.collect(expecting=True)
            turns = [(list(request.begun), rollout) for request in requests for rollout in done[request]]
            for begun, rollout in turns:
                expected = stock_logprobs(stock, PROMPTS[3].ids + begun, rollout.ids)
                torch.testing.assert_close(rollout.sampler_logprobs, expected, atol=2e-4, rtol=0)
            requests = [
                Request(PROMPTS[3], [(i,)], 1.0, b + r.ids + observation, limit) for i, (b, r) in enumerate(turns)
            ]
    least = 1 + 17 + sum(len(request.begun) - 1 for request in requests)  # 1: measuring a token's size
    assert sum(widths) > least if cache_gb else sum(widths) == least


def test_later_turns_together_stay_below_the_length_that_changes_the_model(text_model):
    (engine, learner), stock = engine_of(path := text_model("llama4-chunks"), max_new_tokens=10), stock_model(path)
    with engine.awake(learner):
        engine.submit([first := Request(PROMPTS[0], [(i,) for i in range(6)], 1.0, limit=1)])
        turns = [Request(PROMPTS[0], [(0,)], 1.0, [*r.ids, 9, 8, 7, 6, 5], 2) for r in engine.collect(True)[first]]
        for turn, (rollout,) in zip(turns, engine.generate(turns), strict=True):
            expected = stock_logprobs(stock, PROMPTS[0].ids + turn.begun, rollout.ids)
            torch.testing.assert_close(rollout.sampler_logprobs, expected, atol=2e-4, rtol=0)


def test_in_bf16_a_frozen_head_is_cast_for_the_rollout(llama):
    engine, learner = engine_of(llama, actor_of(llama, lora_rank=2), max_new_tokens=6)
    engine.strategy.dtype = torch.bfloat16
    with engine.awake(learner), torch.profiler.profile(record_shapes=True) as profile:
        (rollouts,) = engine.generate([Request(PROMPTS[1], [(0,)], 1.0)])
    shape = list(learner.module.backbone.model.lm_head.weight.shape)
    assert not [e for e in profile.events() if e.name == "aten::_to_copy" and e.input_shapes[0] == shape]
    assert (learner([Group(PROMPTS[1], rollouts)])[0] - rollouts[0].sampler_logprobs).abs().mean() < 0.03


def test_decoding_adds_an_adapter_to_the_packed_weights(tmp_path):
    path = tiny.save_text_model(tmp_path, random=False, hidden_size=256)
    engine, learner = engine_of(path, tiny.randomise(actor_of(path, lora_rank=4), scale=0.05), max_new_tokens=16)
    with engine.awake(learner):
        (rollouts,) = engine.generate([Request(PROMPTS[1], [(0,), (1,)], 1.0)])
    expected = learner([Group(PROMPTS[1], rollouts)])[0]
    torch.testing.assert_close(flat(r.sampler_logprobs for r in rollouts), expected, atol=1e-3, rtol=0)


def test_a_large_group_is_cut_evenly():
    assert [len(piece.rollouts) for piece in Packer(True).split(random_groups([(5, [11] * 8)])[0], 76)] == [4, 4]


@pytest.mark.parametrize(
    ("name", "checkpoints"), [("llama-tied", False), ("llama-tied", True), ("gemma2-softcap", False)]
)
def test_the_budget_from_free_memory_holds_what_a_pass_saves(text_model, name, checkpoints):
    learner = engine_of(text_model(name))[1]
    backbone, saved, spare = learner.module.backbone, {}, 20 * 2**20
    backbone.token_bytes = probe.measure_token_bytes(backbone, torch.float32)
    if checkpoints:
        checkpoint_layers(backbone)
    tokens = learner.tokens_within(base._HEAD_BYTES + spare)

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, torch.Tensor.detach):
        found = backbone(random_groups([(64, [193] * ((tokens - 64) // 192))]))
    assert found.states.requires_grad and (0 if checkpoints else spare / 3) < sum(saved.values()) < spare
    assert (learner.tokens_within(0), learner.tokens_within(2**40)) == (1024, 16384)


@pytest.mark.full
def test_the_gpu_benchmark_runs_on_tiny_shapes():
    script = Path(__file__).parents[1] / "benchmarks" / "gpu.py"
    output = subprocess.check_output([sys.executable, script, "--tiny", "VL-3B", "7B"], text=True)
    assert output.count("| passed: ") == output.count("matrix rate") == output.count("micro-batch") == 2
