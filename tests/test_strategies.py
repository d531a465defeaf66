"""The contract of a strategy: on any number of ranks, the gradient of one process. The back ends run for real."""

import functools
import itertools
from pathlib import Path

import pytest
import torch
from helpers import actor_of, flat, random_groups, relative_error, stock_model, trajectories, untimed, weights
from launch import run_cases, stored, train_case

from lightrft_like.config import ModelConfig, OptimConfig, StrategyConfig
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.distributed import World
from lightrft_like.experience.dispatcher import Dispatcher
from lightrft_like.models.batching import Packer
from lightrft_like.models.loading import ModelLoader
from lightrft_like.strategies import make_strategy

STRATEGIES = {
    "ddp": {"strategy__name": "ddp"},
    "fsdp": {"strategy__name": "fsdp"},
    **{f"zero{stage}": {"strategy__name": "deepspeed", "strategy__zero_stage": stage} for stage in (1, 2, 3)},
    "fsdp-offload": {"strategy__name": "fsdp", "strategy__offload": "all"},
    "zero2-offload": {"strategy__name": "deepspeed", "strategy__zero_stage": 2, "strategy__offload": "optimizer"},
    "zero3-offload": {"strategy__name": "deepspeed", "strategy__offload": "all"},
    "ddp-offloaded-reference": {"strategy__name": "ddp", "strategy__offload_reference": True},
    "fsdp-offloaded-reference": {"strategy__name": "fsdp", "strategy__offload_reference": True},
    "hybrid": {"strategy__name": "fsdp", "strategy__shard_ranks": 2},
    **{
        f"{name}-sp{n}": {"strategy__name": name, "strategy__sequence_parallel": n}
        for name in ("ddp", "fsdp", "deepspeed")
        for n in (2, 3)
    },
}
MAIN = ["ddp", "fsdp", "zero1", "zero2", "zero3"]
# With beta1 = 0 and no clipping, the first moment in a checkpoint is the last update's raw gradient.
RAW = {"optim__betas": [0, 0.999], "optim__max_grad_norm": None, "optim__learning_rate": 1e-4, "run__keep_best": False}
UNEVEN = {"rollout__stop": list("abcdefghijklmnopqrstuvwxyz"), "rollout__group_size": 3, "evaluate": True}
MEDIA = {"data": "media", "data__shuffle": False}
PPO = {"algorithm__name": "ppo", "optim__updates_per_step": 2}
SFT = {"supervised": True, "data__rows_per_step": 2}
# name: (model, settings)
JOBS = {
    "grpo": ("llama-tied", UNEVEN),
    "ppo": ("mistral-window", UNEVEN | PPO),
    "sft": ("llama-tied", SFT | {"data__rows_per_step": 5, "evaluate": True}),
    "grpo-media": ("qwen3-vl", UNEVEN | MEDIA),
    "ppo-media": ("qwen2.5-vl", UNEVEN | MEDIA | PPO | {"run__max_steps": 3}),
    "sft-media": ("qwen3-vl", SFT | MEDIA | {"run__max_steps": 1}),
    "frozen-towers": (
        "qwen2.5-vl",
        UNEVEN | MEDIA | {"model__freeze_towers": True, "model__gradient_checkpointing": True},
    ),
    "idle-ranks": (
        "llama-tied",
        {"rollout__prompts_per_step": 1, "rollout__group_size": 2, "optim__updates_per_step": 2},
    ),
    "lora": ("qwen2.5-vl", UNEVEN | MEDIA | {"model__lora_rank": 3, "optim__ema_decay": 0.5, "algorithm__kl_coef": 5}),
    "experts": ("gpt-oss-sinks", UNEVEN | {"optim__aux_loss_coef": 0.5, "model__gradient_checkpointing": True}),
    "audio": ("qwen2-audio", {"data": "audio"}),
    "recurrent": ("lfm2-hybrid", UNEVEN),
    "clipped": ("llama-tied", {"optim__max_grad_norm": 0.01, "optim__weight_decay": 0.1, "poisoned": [1]}),
}
CORE = ["grpo", "ppo", "sft", "grpo-media", "ppo-media", "sft-media"]
QUICK = [
    *itertools.product([2], MAIN, ["grpo-media", "ppo", "sft"]),
    *itertools.product([2], ["fsdp", "zero2", "zero3"], ["idle-ranks", "lora", "clipped"]),
    (2, "fsdp", "audio"),
    (2, "fsdp-sp2", "grpo-media"),
    (2, "deepspeed-sp2", "experts"),
]
FULL = [
    *itertools.product([1, 2, 3], MAIN, CORE),
    *itertools.product([3], MAIN, [job for job in JOBS if job not in CORE]),
    *itertools.product([2], ["fsdp-offload", "zero2-offload", "zero3-offload"], ["ppo-media", "lora", "clipped"]),
    *itertools.product([2], ["ddp-offloaded-reference", "fsdp-offloaded-reference"], ["grpo"]),
    *(
        (n, f"{name}-sp{n}", job)
        for n in (2, 3)
        for name in ("ddp", "fsdp", "deepspeed")
        for job in ["ppo", "sft", "grpo-media", "experts"]
    ),
    *itertools.product([4], ["hybrid", "fsdp-sp2"], ["ppo-media", "clipped"]),
]
FULL = [case for case in FULL if case not in QUICK]
# GPUs do not use the CPU kernels, so the quick cases also run without them. These do so by default, as does `moved`.
QUICK_WITHOUT_KERNELS = [(2, name, "grpo-media") for name in ("ddp", "fsdp", "zero3")]
FULL_WITHOUT_KERNELS = [case for case in QUICK if case not in QUICK_WITHOUT_KERNELS]
OWN_ENGINE = {"rollout__engine": f"{Path(__file__).parents[1]}/examples/own_engine/engine.py:GenerateEngine"}
SMALL_BUDGET = {"strategy__max_tokens_per_batch": 36}  # makes several micro-batches


@pytest.fixture(scope="module")
def case_of(text_model, media_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")

    def make(job, folder, **settings):
        model, own = JOBS[job]
        path = media_model(model) if "data" in own else text_model(model)
        return {"path": path, "folder": root / folder, **RAW, **own, **settings}

    make.root = root
    return make


@pytest.fixture(scope="module")
def one_process(case_of):
    return functools.cache(lambda job: train_case(**case_of(job, job)).output_dir)


@pytest.fixture(scope="module")
def launched(case_of):
    """One launch serves all the cases of a number of ranks."""

    def launch(ranks, full):
        chosen = [(strategy, job) for n, strategy, job in (FULL if full else QUICK) if n == ranks]
        cases = [case_of(job, f"{ranks}-{name}-{job}", **SMALL_BUDGET, **STRATEGIES[name]) for name, job in chosen]
        try:
            run_cases(ranks, case_of.root, cases)
        except AssertionError as error:
            return error

    return functools.cache(launch)


def assert_same_run(folder, expected, tolerance=1e-5):
    ours, theirs = stored(folder), stored(expected)
    assert list(ours) == list(theirs)
    for part in {".".join(key.split(".")[:2]) for key in theirs}:  # such as actor.exp_avg, the raw gradient
        pair = (flat(tensors[key].float() for key in theirs if key.startswith(part)) for tensors in (ours, theirs))
        assert relative_error(*pair) < tolerance, part
    assert relative_error(weights(folder), weights(expected)) < tolerance
    samples = [[(s["row"], s["completion_ids"]) for s in trajectories(run)] for run in (folder, expected)]
    assert samples[0] == samples[1]
    for line, other in zip(untimed(folder), untimed(expected), strict=True):
        assert line == {k: v if v is None else pytest.approx(v, rel=1e-4, abs=1e-5) for k, v in other.items()}


@pytest.mark.parametrize(
    ("ranks", "strategy", "job"), [*QUICK, *(pytest.param(*c, marks=pytest.mark.full) for c in FULL)]
)
def test_gradients_equal_one_process(launched, one_process, case_of, ranks, strategy, job):
    failure, folder = launched(ranks, (ranks, strategy, job) in FULL), case_of.root / f"{ranks}-{strategy}-{job}"
    assert (folder / "model").exists(), failure
    assert_same_run(folder, one_process(job))
    assert (untimed(folder)[0].get("grad_norm", 0) is None) == (job == "clipped")


def cases_without_kernels(case_of, chosen):
    return [case_of(job, f"torch-{name}-{job}", **SMALL_BUDGET, **STRATEGIES[name]) for _, name, job in chosen]


@pytest.fixture(scope="module")
def launched_without_kernels(case_of):
    run_cases(2, case_of.root, cases_without_kernels(case_of, FULL_WITHOUT_KERNELS), cpu_kernels=False)


@pytest.mark.parametrize(
    ("ranks", "strategy", "job"),
    [*QUICK_WITHOUT_KERNELS, *(pytest.param(*case, marks=pytest.mark.full) for case in FULL_WITHOUT_KERNELS)],
)
def test_gradients_without_the_cpu_kernels_equal_one_process(request, one_process, case_of, ranks, strategy, job):
    is_quick = (ranks, strategy, job) in QUICK_WITHOUT_KERNELS
    request.getfixturevalue("moved" if is_quick else "launched_without_kernels")
    assert_same_run(case_of.root / f"torch-{strategy}-{job}", one_process(job))


@pytest.fixture(scope="module")
def moved(case_of):
    """Runs that stop and go on, on two ranks without the CPU kernels, and then here."""
    adam = {"optim__betas": [0.9, 0.999], "optim__ema_decay": 0.5, "evaluate": False}
    cases = [
        case_of("ppo", f"to-{target}", **adam, **STRATEGIES[strategy], run__max_steps=steps)
        for target in ("one", "zero2", "zero3")
        for strategy, steps in [("fsdp", 1), *([(target, 2), ("fsdp", 3)] if target != "one" else [])]
    ]
    for name in ("fsdp", "zero1", "zero2", "zero3"):
        low = {"model__precision": "bf16", "optim__learning_rate": 1e-6, **STRATEGIES[name], "evaluate": False}
        cases.append(case_of("grpo", f"bf16-{name}", **low, run__max_steps=1))
        for folder, steps in ((f"whole-{name}", 2), (f"8bit-{name}", 1), (f"8bit-{name}", 2)):
            cases.append(case_of("grpo", folder, **low, optim__optimizer="adamw_8bit", run__max_steps=steps))
    cases.append(case_of("grpo", "own-engine-fsdp", **OWN_ENGINE, **STRATEGIES["fsdp"]))
    cases += cases_without_kernels(case_of, QUICK_WITHOUT_KERNELS)  # they share this launch
    run_cases(2, case_of.root, cases, cpu_kernels=False)
    for folder in ("to-one", "unmoved"):
        train_case(**case_of("ppo", folder, **adam, run__max_steps=3))
    return case_of.root


@pytest.mark.parametrize("target", ["one", "zero2", "zero3"])
def test_a_run_saved_on_two_fsdp_ranks_continues_elsewhere(moved, target):
    assert_same_run(moved / f"to-{target}", moved / "unmoved")


def test_a_users_engine_gets_whole_weights_from_two_fsdp_ranks(moved, case_of):
    expected = train_case(**case_of("grpo", "own-engine", **OWN_ENGINE)).output_dir
    assert_same_run(moved / "own-engine-fsdp", expected)


@pytest.mark.parametrize("name", ["fsdp", "zero1", "zero2", "zero3"])
def test_bf16_compute_trains_fp32_masters(moved, case_of, name):
    start = stored(train_case(**case_of("grpo", "still", optim__learning_rate=0)).output_dir, "actor.model")
    change = flat(stored(moved / f"bf16-{name}", "actor.model").values()) - flat(start.values())
    assert change.abs().median().item() == pytest.approx(1e-6, rel=0.05)
    assert change.abs().max().item() < 1.2e-6
    assert untimed(moved / f"bf16-{name}")[0]["kl"] == 0


@pytest.mark.parametrize("name", ["fsdp", "zero1", "zero2", "zero3"])
def test_8_bit_state_resumes_exactly_under_the_same_strategy(moved, name):
    assert any(tensor.dtype == torch.uint8 for tensor in stored(moved / f"8bit-{name}").values())
    assert torch.equal(weights(moved / f"8bit-{name}"), weights(moved / f"whole-{name}"))
    assert untimed(moved / f"8bit-{name}") == untimed(moved / f"whole-{name}")


@pytest.mark.parametrize("name", ["ddp", "fsdp", "deepspeed"])
def test_bf16_leaves_the_rotary_frequencies_of_every_copy_alone(llama, name):
    strategy = make_strategy(StrategyConfig(name=name), "bf16", World())
    actor, reference = strategy.learner(actor_of(llama), OptimConfig()), strategy.frozen(actor_of(llama))
    expected = stock_model(llama).model.rotary_emb.inv_freq
    with actor.unsharded() as sampled:
        for module in (actor.module, reference.module, sampled):
            assert torch.equal(module.backbone.decoder.rotary_emb.inv_freq, expected)


def test_only_rank_0_reads_the_weights(llama, monkeypatch):
    first = actor_of(llama)
    monkeypatch.setattr(World, "on_main", lambda *_: (first.shape, "shared"))
    config = ModelConfig(path=llama)
    other = ModelLoader(config, Pretrained(config), [], World(rank=1, size=2)).actor()
    assert all(parameter.is_meta for parameter in other.parameters())
    assert [name for name, _ in other.named_parameters()] == [name for name, _ in first.named_parameters()]


def test_work_is_dealt_evenly_by_tokens():
    groups, packer = random_groups([(10, [200] * 4), (10, [5] * 4), (10, [40] * 4), (10, [7] * 4)]), Packer(True)
    plan = Dispatcher(make_strategy(StrategyConfig(), "fp32", World(size=2)), None)._plan(packer, groups)
    first, second = (sum(map(packer.cost, batches)) for batches in plan)
    assert abs(first - second) < 0.2 * (first + second)
