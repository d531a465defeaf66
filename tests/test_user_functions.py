"""A user's loss and advantage: their options, inputs and metrics, against formulas worked by hand."""

import functools
import json
import math
import runpy
from pathlib import Path
from statistics import fmean

import launch
import pytest
import shell
import tiny
import torch
from helpers import (
    ROWS,
    flat,
    low_ids,
    read_lines,
    relative_error,
    rollout_of,
    settings_for,
    stock_logprobs,
    stock_model,
    trajectories,
)

import lightrft_like
from lightrft_like import UserError
from lightrft_like.config import AlgorithmConfig, OptimConfig
from lightrft_like.data.types import Group, Prompt
from lightrft_like.experience.advantages import AdvantageEstimator
from lightrft_like.experience.logged import LoggedMeans, logged_means
from lightrft_like.experience.replay_buffer import ReplayBuffer
from lightrft_like.models.loading import ModelLoader

T = torch.tensor
SAPO = shell.ROOT / "examples/own_loss/sapo.py"


def train(model, folder, rewards=low_ids, **overrides):
    return lightrft_like.train(settings_for(model, folder, **overrides), rewards, ROWS).metrics


def with_own_penalties(logprobs, advantages, entropy, reference_logprobs, bonus, beta):
    return -advantages * logprobs - bonus * entropy + beta * (logprobs - reference_logprobs).square() / 2


def test_a_loss_with_entropy_and_reference_has_the_built_in_terms_gradient(llama, tmp_path, gradients):
    built_in = train(
        llama, tmp_path / "a", algorithm__entropy_coef=0.3, algorithm__kl_coef=2, algorithm__kl_estimator="k2"
    )
    own = train(
        llama,
        tmp_path / "b",
        algorithm__loss=functools.partial(with_own_penalties, beta=2),
        algorithm__loss_kwargs={"bonus": 0.3},
        algorithm__kl_coef=0,
        algorithm__kl_estimator="k2",
    )
    # In the second step the actor has left the reference.
    assert own[1]["kl"] == pytest.approx(built_in[1]["kl"], rel=1e-3) and own[1]["kl"] > 1e-4
    for step in range(2):
        assert relative_error(flat(gradients[2 + step].values()), flat(gradients[step].values())) < 1e-3


def logging_loss(logprobs, advantages, lengths, log_metric):
    log_metric("logprob", logprobs)
    log_metric("mean_logprob", logprobs.mean())
    log_metric("good_logprob", logprobs[advantages > 0])
    log_metric("length", lengths)
    log_metric("nothing", logprobs[:0])
    return -advantages * logprobs


def logging_advantage(rewards, log_metric):
    log_metric("best", rewards.max())
    log_metric("length", -1)
    return rewards - rewards.mean()


LOGGING = {
    "algorithm__loss": "test_user_functions:logging_loss",
    "algorithm__advantage": "test_user_functions:logging_advantage",
    "rewards": "helpers:low_ids",
    "rollout__stop": list("abcdefghijklmnopqrstuvwxyz"),  # so that the responses differ in length
    "run__max_steps": 1,
}


def assert_logged_means(folder):
    (metrics,) = read_lines(folder / "metrics.jsonl")
    samples = trajectories(folder)
    logprobs = [value for sample in samples for value in sample["logprobs"]]
    good = [value for sample in samples if sample["advantages"][0] > 0 for value in sample["logprobs"]]
    groups = {sample["group"] for sample in samples}
    best = [max(sample["reward"] for sample in samples if sample["group"] == group) for group in groups]
    assert len({len(sample["logprobs"]) for sample in samples}) > 1
    assert metrics["logged/logprob"] == pytest.approx(fmean(logprobs), abs=2e-4)
    assert metrics["logged/mean_logprob"] == pytest.approx(fmean(logprobs), abs=2e-4)
    assert metrics["logged/good_logprob"] == pytest.approx(fmean(good), abs=2e-4)
    assert metrics["logged/best"] == pytest.approx(fmean(best))
    assert metrics["logged/nothing"] is None
    # Both functions log "length".
    assert (metrics["logged/length"], metrics["logged/loss_length"]) == (-1, len(logprobs) / len(samples))


@pytest.mark.parametrize("budget", [1, 4096])
def test_logged_means_do_not_depend_on_the_micro_batches(llama, tmp_path, budget):
    lightrft_like.train(settings_for(llama, tmp_path, **LOGGING, strategy__max_tokens_per_batch=budget), data=ROWS)
    assert_logged_means(tmp_path)


@pytest.mark.full
def test_logged_means_do_not_depend_on_the_ranks(llama, tmp_path):
    cases = {
        "fsdp": {"strategy__name": "fsdp", "strategy__max_tokens_per_batch": 1, "rollout__prompts_per_step": 3},
        "sequence": {"strategy__sequence_parallel": 2},
    }
    launch.run_cases(
        2, tmp_path, [LOGGING | case | {"path": llama, "folder": tmp_path / name} for name, case in cases.items()]
    )
    for name in cases:
        assert_logged_means(tmp_path / name)


def test_a_single_number_counts_by_its_weight():
    logged = LoggedMeans("algorithm.loss")
    logged.add("x", 1.0, weight=3)
    logged.add("x", T(5.0), weight=1)
    logged.add("x", T([True, False]), weight=100)
    assert logged_means(logged.take()) == {"x": (3 + 5 + 1) / 6}
    assert not logged.take()
    with pytest.raises(UserError, match=r"algorithm.loss: log_metric\('x'\) takes numbers"):
        logged.add("x", "high")


def test_an_advantage_gets_the_inputs_that_it_names(llama, tmp_path):
    calls = []

    def odd(completion_ids):
        return [ids[0] % 2 or None for ids in completion_ids]

    def advantage(rewards_by_name, completion_ids, truncated, old_logprobs, entropy, reference_logprobs, progress, k):
        calls.append(dict(locals()))
        return [k * values for values in entropy]

    options = {"algorithm__advantage": advantage, "algorithm__advantage_kwargs": {"k": 2}, "algorithm__kl_coef": 0}
    train(llama, tmp_path, [{"name": low_ids, "weight": 3}, odd], rollout__prompts_per_step=1, **options)
    assert [call["progress"] for call in calls] == [0, 1]
    last, samples, start = calls[1], trajectories(tmp_path)[4:], stock_model(llama)
    ids = [sample["completion_ids"] for sample in samples]
    assert last["completion_ids"] == ids
    assert last["truncated"].tolist() == [sample["finish_reason"] == "length" for sample in samples]
    assert last["rewards_by_name"]["low_ids"].tolist() == low_ids(ids)
    assert [None if math.isnan(value) else value for value in last["rewards_by_name"]["odd"].tolist()] == odd(ids)
    for index, sample in enumerate(samples):
        reference = stock_logprobs(start, sample["prompt_ids"], sample["completion_ids"])
        assert last["reference_logprobs"][index].tolist() == pytest.approx(reference.tolist(), abs=2e-4)
        assert last["old_logprobs"][index].tolist() == pytest.approx(sample["logprobs"], abs=2e-4)
        assert sample["advantages"] == pytest.approx([2 * value for value in sample["entropy"]], abs=2e-3)


def test_replayed_samples_keep_each_reward_through_a_checkpoint():
    config = AlgorithmConfig(advantage=lambda rewards_by_name: rewards_by_name["a"], replay_groups=1)
    fields = {"reward": 0.0, "sampler_logprobs": T([-1.0]), "advantages": T([1.0])}
    group = Group(Prompt([1]), [rollout_of([5], rewards={"a": value}, **fields) for value in (3.0, 4.0)], step=1)
    saved, resumed = (ReplayBuffer(config, OptimConfig(), seed=0) for _ in range(2))
    saved.add([group], [], step=1)
    resumed.load_json(json.loads(json.dumps(saved.to_json())))
    (replayed,) = resumed.sample(step=2)
    AdvantageEstimator(config, 100).compute([replayed], kl_coef=0)
    assert [rollout.advantages.item() for rollout in replayed.rollouts] == [3, 4]


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ({"loss": f"{SAPO}:sapo", "loss_kwargs": {"tau_positiv": 1}}, "loss_kwargs.tau_positiv: .*tau_positive"),
        ({"loss": lambda logprobs, **_: logprobs, "loss_kwargs": {"tau": 1}}, "tau: .* has no such parameter"),
        ({"loss": f"{SAPO}:sapo", "loss_kwargs": {"advantages": 1}}, "the trainer supplies 'advantages'"),
        ({"loss_kwargs": {"tau": 1}}, "loss_kwargs has no effect with loss 'ppo'"),
        ({"advantage_kwargs": {"tau": 1}}, "advantage_kwargs has no effect with advantage 'group'"),
        ({"advantage": lambda reward: reward}, "algorithm.advantage: .* needs 'reward'"),
        ({"loss": lambda logprobs, /: logprobs}, "'logprobs' as a keyword argument"),
        ({"loss": f"{SAPO}:sapo", "kl_coef": 0, "reference_refresh_every": 2}, "no effect at kl_coef 0"),
    ],
)
def test_mistakes_are_refused_before_the_model_loads(llama, tmp_path, monkeypatch, algorithm, message):
    monkeypatch.setattr(ModelLoader, "actor", lambda *_: pytest.fail("the model was loaded"))
    with pytest.raises(UserError, match=message):
        train(llama, tmp_path, algorithm=algorithm)


def test_kwargs_get_the_basic_inputs_and_any_option_and_load_no_reference():
    config = AlgorithmConfig(loss=lambda **kwargs: kwargs, loss_kwargs={"eps": "1e-6", "mode": "e1"}, kl_coef=0)
    given = config.user_loss()(logprobs=1, old_logprobs=2, advantages=3, lengths=4, entropy=5, reference_logprobs=6)
    assert given == {"logprobs": 1, "old_logprobs": 2, "advantages": 3, "lengths": 4, "eps": 1e-6, "mode": "e1"}
    assert not config.needs_reference


def test_an_object_from_python_is_called_itself_and_its_run_resumes(llama, tmp_path):
    class Counting:
        calls = 0

        def __call__(self, rewards):
            self.calls += 1
            return rewards

    advantage = Counting()
    for steps in (1, 2):
        metrics = train(llama, tmp_path, algorithm__advantage=advantage, run__max_steps=steps)
    assert advantage.calls == 4 and [line["step"] for line in metrics] == [1, 2]
    assert lightrft_like.load_config(tmp_path / "config.yaml").algorithm.advantage == f"{__name__}:Counting"


def test_the_sapo_example_is_short_and_logs_its_gates_slope():
    assert len(SAPO.read_text().splitlines()) < 20
    logged = {}
    logprobs = T([1.0, 2.0, 0.5]).log().requires_grad_()
    advantages = T([1.0, 1.0, -1.0])
    runpy.run_path(str(SAPO))["sapo"](logprobs, torch.zeros(3), advantages, logged.__setitem__).sum().backward()
    ungated_gradient = -advantages * logprobs.exp()
    torch.testing.assert_close(logged["gradient_kept"], logprobs.grad / ungated_gradient)


def test_the_page_runs_as_written(tmp_path, monkeypatch):
    shell.enter(tmp_path, monkeypatch)
    tiny.save_text_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    for language, code in shell.blocks("docs/own-loss.md"):
        if language == "python":
            Path("snippet.py").write_text(code)
        shell.run("bash", "-eo", "pipefail", "-c", "python snippet.py" if language == "python" else code)
    last = {path.parent.name: read_lines(path)[-1] for path in Path("out").glob("*/metrics.jsonl")}
    assert 0.5 < last["own_loss"]["logged/gradient_kept"] <= 1 and 0.5 < last["sapo"]["logged/gradient_kept"] <= 1
    assert last["own_advantage"]["logged/advantage_size"] >= 0
    assert lightrft_like.load_config("out/sapo/config.yaml").algorithm.loss_kwargs["tau_negative"] == 1.1
