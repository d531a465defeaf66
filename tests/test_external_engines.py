"""The engines' contract, and training with vLLM and SGLang. With TEST_ON_GPU set, on their real kernels."""

import functools
import json
import math
import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import contract
import launch
import psutil
import pytest
import torch
from helpers import ROWS, loader_of, low_ids, read_lines, settings_for, trajectories
from safetensors.torch import load_file

import lightrft_like
from lightrft_like import errors
from lightrft_like.algorithms.losses import importance_weights
from lightrft_like.config import AlgorithmConfig, ModelConfig, OptimConfig, RolloutConfig, StrategyConfig
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.distributed import World
from lightrft_like.engines import factory
from lightrft_like.engines.sampling import Sample
from lightrft_like.engines.weight_sync import buckets, stream_weights
from lightrft_like.errors import TrainingError, UserError
from lightrft_like.strategies import make_strategy

ON_GPU = bool(os.environ.get("TEST_ON_GPU"))
WIDE = "qwen2.5-vl-wide"
full = pytest.mark.full
cpu_only = pytest.mark.skipif(ON_GPU, reason="it needs no kernels, or its model is too narrow for real ones")


def require(engine, ranks=1):
    if ON_GPU and engine != "native" and not find_spec(engine):
        pytest.skip(f"{engine} is not installed")
    if ON_GPU and torch.cuda.device_count() < ranks:
        pytest.skip(f"it needs {ranks} GPUs")


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory, text_model, media_model):
    @functools.cache
    def run(engine, model, kinds, cpu_kernels=True):
        output = tmp_path_factory.mktemp("contract") / "failures.json"
        command = [
            sys.executable,
            contract.__file__,
            engine,
            (media_model if kinds else text_model)(model),
            kinds,
            output,
        ]
        environment = launch.with_engines(launch.environment_with(cpu_kernels))
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stderr[-4000:]
        return json.loads(output.read_text())

    return run


@pytest.mark.parametrize("check", contract.CHECKS)
@pytest.mark.parametrize(
    ("engine", "cpu_kernels"),
    [
        # GPUs do not use the CPU kernels, so each engine runs both ways: one by default, and one in the full suite.
        ("native", False),
        ("vllm", False),
        ("sglang", True),
        pytest.param("native", True, marks=[full, cpu_only]),
        pytest.param("vllm", True, marks=[full, cpu_only]),
        pytest.param("sglang", False, marks=[full, cpu_only]),
    ],
)
def test_contract(verdicts, engine, cpu_kernels, check):
    require(engine)
    failure = verdicts(engine, WIDE, "image video", cpu_kernels).get(check, "an earlier check broke the engine")
    assert failure is None, failure


@full
@cpu_only
@pytest.mark.parametrize(
    ("engine", "model", "kinds"),
    [("vllm", "qwen2-audio-30s", "audio"), ("vllm", "qwen3-vl", "image video"), ("vllm", "smolvlm", "image")],
)  # fmt: skip
def test_contract_on_other_models(verdicts, engine, model, kinds):
    assert verdicts(engine, model, kinds) == dict.fromkeys(contract.CHECKS)


FSDP, ZERO = {"strategy__name": "fsdp"}, {"strategy__name": "deepspeed"}
SPLIT = {"rollout__tensor_parallel": 2, "rollout__prompts_per_step": 3}
CASES = {
    "vllm-quick": {"tensor-parallel-lora": FSDP | SPLIT | {"model__lora_rank": 2, "data": "media", "evaluate": True}},
    "vllm": {
        "fsdp": FSDP,
        "zero-3": ZERO,
        "zero-3-lora": ZERO | {"model__lora_rank": 2},
        "zero-2": ZERO | {"strategy__zero_stage": 2, "rollout__top_k": 20},
        "tensor-parallel-with-an-idle-rank": SPLIT | {"rollout__prompts_per_step": 1},
        "audio": FSDP | {"data": "audio"},
    },
    "sglang": {"fsdp": FSDP | {"data": "media", "evaluate": True}, "zero-3": ZERO | {"model__lora_rank": 2}},
}


@pytest.mark.parametrize(
    ("name", "cpu_kernels"),
    [
        ("vllm-quick", True),
        pytest.param("vllm-quick", False, marks=[full, cpu_only]),
        pytest.param("vllm", False, marks=full),
        pytest.param("sglang", False, marks=full),
    ],
)
def test_grpo_on_two_ranks_samples_from_the_current_weights(name, cpu_kernels, media_model, tmp_path):
    engine = name.removesuffix("-quick")
    require(engine, ranks=2)
    shared = {"rollout__engine": engine, "rollout__cache_gb": 0.05, "run__max_steps": 3, "optim__learning_rate": 1e-2}
    shared |= {"model__precision": "auto" if ON_GPU else "fp32", "data__max_prompt_tokens": 300}
    cases = [
        {
            "path": media_model("qwen2-audio-30s" if title == "audio" else WIDE),
            "folder": tmp_path / title,
            **shared,
            **case,
        }
        for title, case in CASES[name].items()
        if not (ON_GPU and title == "audio")
    ]
    launch.run_cases(2, tmp_path, cases, cpu_kernels)
    for case in cases:
        steps = [line for line in read_lines(case["folder"] / "metrics.jsonl") if line["step"]]
        assert max(line["logprob_gap"] for line in steps) < (0.1 if ON_GPU else 1e-4), case
        assert steps[-1]["kl"] > 1e-3, "the weights moved far more than the gap"
        samples = [tuple(line["completion_ids"]) for line in trajectories(case["folder"])]
        assert len(samples) == 3 * 4 * case.get("rollout__prompts_per_step", 2)
        assert len(set(samples)) > 0.8 * len(samples)


@full
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_sglang_process_outlives_a_job_that_is_killed(number, media_model, tmp_path):
    require("sglang")
    case = {"path": media_model(WIDE), "folder": tmp_path / "run", "rollout__engine": "sglang", "run__max_steps": 9999}
    case |= {"rollout__cache_gb": 0.05, "model__precision": "auto" if ON_GPU else "fp32"}
    environment = launch.with_engines()
    job = subprocess.Popen([sys.executable, launch.__file__, launch.write_cases(tmp_path, [case])], env=environment)
    launch.wait_for(Path(case["folder"], "trajectories", "step-000002.jsonl").exists, job)
    processes = psutil.Process(job.pid).children(recursive=True)
    job.send_signal(number)
    assert len(processes) >= 3
    assert job.wait(60) == (-number if number == signal.SIGKILL else 128 + number)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in psutil.wait_procs(processes, 10)[1])


def learner_of(path, **settings):
    return make_strategy(StrategyConfig(), "fp32", World()).learner(loader_of(path, **settings).actor(), OptimConfig())


@cpu_only
@pytest.mark.parametrize("model", ["llama-tied", "gpt2-learned-positions", "mixtral-experts", "qwen2.5-vl", "gemma3"])
def test_the_stream_has_the_names_and_layouts_of_a_checkpoint(model, text_model, media_model):
    path = (text_model if "-" in model and "vl" not in model else media_model)(model)
    streamed, saved = dict(stream_weights(learner_of(path))), load_file(Path(path, "model.safetensors"))
    assert streamed.keys() == saved.keys()
    assert all(torch.equal(streamed[name], saved[name]) for name in saved)


@cpu_only
@pytest.mark.parametrize("four_bits", [False, True])
def test_the_stream_merges_adapters_and_leaves_the_base_alone(llama, four_bits):
    actor = learner_of(llama, lora_rank=2, load_in_4bit=four_bits)
    base = {name: tensor.clone() for name, tensor in stream_weights(actor)}
    for parameter in actor.parameters.values():
        parameter.data.normal_()
    before = [parameter.clone() for parameter in actor.module.parameters()]
    merged = dict(stream_weights(actor))
    assert merged.keys() == load_file(Path(llama, "model.safetensors")).keys()
    name = "model.layers.1.mlp.up_proj"
    a, b = (actor.parameters[f"{name}.lora_{side}.default.weight"] for side in "AB")
    torch.testing.assert_close(merged[f"{name}.weight"], base[f"{name}.weight"] + 2 * b @ a)
    assert all(map(torch.equal, before, actor.module.parameters()))


@cpu_only
def test_the_stream_merges_adapters_on_fused_experts(text_model):
    actor = learner_of(text_model("mixtral-experts"), lora_rank=2, lora_targets=["q_proj", "w1", "w2", "w3"])
    base = {name: tensor.clone() for name, tensor in stream_weights(actor)}
    for parameter in actor.parameters.values():
        parameter.data.normal_()
    changed = {name for name, tensor in stream_weights(actor) if not torch.equal(tensor, base[name])}
    assert changed == {name for name in base if ".experts." in name or "q_proj" in name}


def test_buckets_are_bounded_and_lose_nothing():
    weights = [(str(index), torch.zeros(size)) for index, size in enumerate([1, 1, 1, 1, 9, 2, 2, 1])]
    assert [[name for name, _ in b] for b in buckets(weights, 16, 3)] == [list(s) for s in ("012", "3", "4", "56", "7")]


@pytest.mark.parametrize(
    ("mode", "short", "long"),
    [("token_truncate", 0.99005, 0.99005), ("token_mask", 0.99005, 0.99005), ("sequence_truncate", 0.90484, 4.54e-5),
     ("sequence_mask", 0.90484, 0)],
)  # fmt: skip
def test_a_small_gap_switches_long_answers_off_only_in_the_sequence_modes(mode, short, long):
    weights, _ = importance_weights(torch.full((1010,), -0.01), [10, 1000], AlgorithmConfig(correction=mode))
    assert weights.tolist() == pytest.approx([short] * 10 + [long] * 1000, rel=1e-3)


def test_large_weights_are_capped_or_masked():
    gaps = torch.tensor([200.0, math.log(1.5), -200.0])
    for mode, expected in (("token_truncate", [2, 1.5, 0]), ("token_mask", [0, 1.5, 0])):
        assert importance_weights(gaps, [3], AlgorithmConfig(correction=mode))[0].tolist() == pytest.approx(expected)


def offset_by(monkeypatch, offset):
    made = Sample.rollout

    def rollout(self):
        result = made(self)
        result.sampler_logprobs += offset
        return result

    monkeypatch.setattr(Sample, "rollout", rollout)


@cpu_only
def test_the_gradient_carries_the_importance_weights(llama, tmp_path, monkeypatch, gradients):
    offset_by(monkeypatch, 0.01)
    for mode in ("none", "token_truncate"):
        settings = settings_for(llama, tmp_path / mode, run__max_steps=1, algorithm__correction=mode)
        (line,) = lightrft_like.train(settings, low_ids, ROWS).metrics
    assert (line["importance_weight"], line["importance_ess"]) == pytest.approx((math.exp(-0.01), 1), abs=1e-5)
    for name, plain in gradients[0].items():
        torch.testing.assert_close(gradients[1][name], plain * math.exp(-0.01), atol=1e-6, rtol=1e-4)


@cpu_only
def test_a_gap_beyond_rounding_stops_the_run_with_its_likely_causes(llama, tmp_path, monkeypatch, gradients):
    offset_by(monkeypatch, 0.05)
    with pytest.raises(TrainingError, match=r"(?s)differ from the trainer's by 0\.05.*Likely causes:\n- "):
        lightrft_like.train(settings_for(llama, tmp_path), low_ids, ROWS)
    assert not gradients


@pytest.mark.parametrize(
    ("device", "installed", "known", "settings", "expected", "reason"),
    [
        ("cpu", "vllm", True, {}, "native", "no GPU"),
        ("cuda", "", True, {}, "native", "vllm is not installed and sglang is not installed"),
        ("cuda", "vllm", True, {}, "vllm", "has LlamaForCausalLM"),
        ("cuda", "sglang", True, {}, "sglang", "has LlamaForCausalLM"),
        ("cuda", "vllm", False, {}, "native", "vllm does not have LlamaForCausalLM"),
        ("cuda", "vllm", True, {"top_p": 0.9, "temperature": 0.7}, "native", "only at a temperature of 1"),
    ],
)
def test_auto_says_which_engine_and_why(llama, monkeypatch, device, installed, known, settings, expected, reason):
    monkeypatch.setattr(factory, "find_spec", lambda name: name == installed or None)
    for engine in (factory.VllmEngine, factory.SglangEngine):
        monkeypatch.setattr(engine, "has_architecture", staticmethod(lambda _: known))
    name, why = factory.choose_engine(RolloutConfig(**settings), Pretrained(ModelConfig(path=llama)), device, False)
    assert name == expected and reason in why


@full
@pytest.mark.parametrize("engine", ["VllmEngine", "SglangEngine"])
def test_each_engine_is_asked_which_architectures_it_has(engine):
    require(engine.removesuffix("Engine").lower())
    code = (
        f"from lightrft_like.engines.factory import {engine} as e; "
        "assert e.has_architecture('LlamaForCausalLM') > e.has_architecture('Nothing')"
    )
    subprocess.run([sys.executable, "-c", code], env=launch.with_engines(), check=True)


@cpu_only
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"engine": "sglang"}, r"pip install '\.\[sglang\]'"),
        ({"engine": "vllm", "tensor_parallel": 2}, "does not divide a node's 1 rank"),
        ({"engine": "vllm", "temperature": 3}, "only at temperatures from 0.01 to 2"),
        ({"engine": "vllm", "engine_options": {"dtype": "half"}}, "engine_options.dtype: the trainer sets this"),
        ({"engine_options": {"quantization": "fp8"}}, "unless the engine is named"),
        ({"tensor_parallel": 2}, "no effect on `native`, which was chosen because there is no GPU"),
        ({"memory_fraction": 0.5}, "no effect without a GPU"),
    ],
)
def test_engine_settings_that_cannot_work_are_refused(llama, tmp_path, monkeypatch, settings, message):
    monkeypatch.setattr(
        errors.importlib.util, "find_spec", lambda name, *_: None if name == "sglang" else find_spec(name)
    )
    with pytest.raises(UserError, match=message):
        lightrft_like.train(
            settings_for(llama, tmp_path, **{f"rollout__{k}": v for k, v in settings.items()}), low_ids, ROWS
        )


@cpu_only
def test_sglang_is_refused_for_qwen2_audio(media_model, tmp_path):
    with pytest.raises(UserError, match="attend to a clip's padding"):
        lightrft_like.train(settings_for(media_model("qwen2-audio"), tmp_path, rollout__engine="sglang"), low_ids, ROWS)
