"""The presets' losses and estimators: worked examples, TRL's values, and that each learns on any number of ranks."""

import math
from pathlib import Path
from statistics import fmean, stdev

import datasets
import launch
import pytest
import torch
import trl
import trl.rewards
from helpers import (
    ROWS,
    flat,
    low_ids,
    relative_error,
    rollout_of,
    settings_for,
    stock_logprobs,
    stock_model,
    trajectories,
)
from hypothesis import given
from hypothesis import strategies as st

import lightrft_like
from lightrft_like.algorithms.losses import drift, policy_loss, token_weights
from lightrft_like.algorithms.shaping import Moments, overlong_penalty
from lightrft_like.config.algorithm import PRESETS, AlgorithmConfig
from lightrft_like.data.types import Group, Prompt
from lightrft_like.errors import UserError
from lightrft_like.experience.advantages import AdvantageEstimator, mark_high_entropy

SAPO = Path(__file__).parents[1] / "examples/own_loss/sapo.py"
T, LN = torch.tensor, math.log


def loss_and_gradient(ratios, advantages, lengths, **settings):
    logprobs = (T(ratios).log() - 1).requires_grad_()
    losses, _ = policy_loss(
        logprobs, -torch.ones(len(ratios)), T(advantages).float(), lengths, AlgorithmConfig(**settings)
    )
    losses.sum().backward()
    return losses.tolist(), logprobs.grad.tolist()


@pytest.mark.parametrize(
    ("settings", "ratios", "advantages", "losses", "gradient"),
    [
        ({"name": "dapo"}, [1.25, 1.3, 0.7, 0.7], [1, 1, -1, 1], [-1.25, -1.28, 0.8, -0.7], [-1.25, 0, 0, -0.7]),
        ({"dual_clip": 3}, [5.0, 2.0, 5.0, 1.0], [-1, -1, 1, 0], [3, 2, -1.2, 0], [0, 2, 0, 0]),
        # Geometric means: 1 for the first response, which is inside the clip, and 2 for the second.
        ({"name": "gspo"}, [2.0, 0.5, 4.0, 1.0], [3, 3, 1, 1], [-3, -3, -1.0004, -1.0004], [-3, -3, 0, 0]),
        # Clipped log-ratios: 0.4 and -1 with a positive advantage, 1 and -0.4 with a negative one.
        (
            {"name": "gmpo"},
            [math.e, 1 / math.e] * 2,
            [1, 1, -1, -1],
            [-math.exp(-0.3)] * 2 + [math.exp(0.3)] * 2,
            [0, -math.exp(-0.3), math.exp(0.3), 0],
        ),
        (
            {"name": "cispo"},
            [8.0, 1.0, 0.1, 1.0],
            [1, 2, -1, 0],
            [-5 * (LN(8) - 1), 2, 0.1 * (LN(0.1) - 1), 0],
            [-5, -2, 0.1, 0],
        ),
        ({"name": "cpgd"}, [2.0, 0.5, 2.0, 0.5], [1, 1, -1, -1], [-LN(1.2), LN(2), LN(2), LN(0.8)], [0, -1, 1, 0]),
        ({"name": "rejection_sampling"}, [1.0, 1.0, 2.0, 1.0], [1, 0, 1, 0], [1, 0, 1 - LN(2), 0], [-1, 0, -1, 0]),
    ],
)
def test_worked_losses_of_two_responses(settings, ratios, advantages, losses, gradient):
    values, slopes = loss_and_gradient(ratios, advantages, [2, 2], **settings)
    assert values == pytest.approx(losses, abs=1e-5) and slopes == pytest.approx(gradient, abs=1e-5)


def test_the_drift_pulls_towards_the_old_policy_with_a_bounded_force():
    logprobs = T([0.5, 1.0, 2.0, 9.0]).log().requires_grad_()
    drift(logprobs, torch.zeros(4)).sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([-0.5, 0, 1, 2])


@pytest.mark.parametrize("name", PRESETS)
def test_extreme_ratios_leave_every_gradient_finite(name):
    logprobs = T([200.0, -200.0, 200.0, -200.0], requires_grad=True)
    losses = policy_loss(logprobs, torch.zeros(4), T([1.0, 1.0, -1.0, 0.0]), [1, 1, 2], AlgorithmConfig(name=name))[0]
    (losses + drift(logprobs, torch.zeros(4))).sum().backward()
    assert logprobs.grad.isfinite().all()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"name": "dapo"}, {"loss_type": "dapo", "epsilon_high": 0.28}),
        ({"name": "dr_grpo"}, {"loss_type": "dr_grpo"}),
        ({"name": "cispo", "clip_high": 0.3}, {"loss_type": "cispo", "epsilon_high": 1.3}),
        ({"name": "gspo", "clip": 0.1, "clip_high": 0.15},
         {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.1, "epsilon_high": 0.15}),
        ({"dual_clip": 1.5}, {"loss_type": "grpo", "delta": 1.5}),
        ({"name": "gmpo"}, None),
        ({"loss": f"{SAPO}:sapo", "loss_kwargs": {"tau_positive": 0.7, "tau_negative": 3}},
         {"loss_type": "sapo", "sapo_temperature_pos": 0.7, "sapo_temperature_neg": 3}),
    ],
)  # fmt: skip
def test_losses_equal_trl_on_the_same_tensors(llama, tmp_path, ours, theirs):
    from trl.experimental import gmpo

    generator, lengths = torch.Generator().manual_seed(0), [3, 7, 1, 5, 6, 2, 4, 7]
    mask = torch.arange(7) < T(lengths)[:, None]
    old, advantages = -torch.rand(8, 7, generator=generator), torch.randn(8, generator=generator)
    logprobs = (old + 0.4 * torch.randn(8, 7, generator=generator)).requires_grad_()
    config = AlgorithmConfig(**ours)
    tokens = {"logprobs": logprobs[mask], "old_logprobs": old[mask], "lengths": lengths}
    tokens["advantages"] = advantages.repeat_interleave(T(lengths))
    if user_loss := config.user_loss():
        losses = user_loss(**tokens, log_metric=lambda name, value: None)
    else:
        losses, clipped = policy_loss(**tokens, config=config)
        assert clipped.any()
    loss = (losses * T(token_weights(lengths, config.reduction, 9)).repeat_interleave(T(lengths))).sum()

    kind, settings = (trl.GRPOTrainer, trl.GRPOConfig) if theirs else (gmpo.GMPOTrainer, gmpo.GMPOConfig)
    shared = {"use_cpu": True, "bf16": False, "max_completion_length": 9, "report_to": "none"}
    arguments = settings(tmp_path, **shared, **theirs or {})
    trainer = kind(llama, low_ids, args=arguments, train_dataset=datasets.Dataset.from_list(ROWS))
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (logprobs, torch.zeros(8, 7), None)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = {
        "prompt_ids": mask.long(),
        "prompt_mask": mask,
        "completion_ids": mask.long(),
        "completion_mask": mask.long(),
    }
    inputs |= {"advantages": advantages, "old_per_token_logps": old, "num_items_in_batch": mask.sum()}
    expected = trainer._compute_loss(trainer.model, inputs)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(*(torch.autograd.grad(value, logprobs)[0] for value in (loss, expected)))


def advantages_of(rewards, moments=Moments(), progress=0.0, **settings):  # noqa: B008
    """A reward is a number for a response of one token, or a list with a number for each token."""
    groups = []
    for own in rewards:
        groups.append(Group(Prompt([1]), []))
        for index, reward in enumerate(own):
            dense = isinstance(reward, list)
            arrays = {"token_rewards": T(reward).float(), "values": torch.zeros(len(reward))} if dense else {}
            rollout = rollout_of(
                [index] * (len(reward) if dense else 1), reward=sum(reward) if dense else reward, **arrays
            )
            groups[-1].rollouts.append(rollout)
    estimator = AdvantageEstimator(AlgorithmConfig(**settings), 100)
    estimator.reward_moments = moments
    estimator.compute(groups, 0.0, progress)
    return torch.cat([rollout.advantages for group in groups for rollout in group.rollouts]).tolist()


RAW = {"advantage": "reward"}


@pytest.mark.parametrize(
    ("settings", "rewards", "expected"),
    [
        ({"name": "dr_grpo"}, [[1, 2, 6]], [-2, -1, 3]),
        ({"name": "rloo"}, [[1, 2, 6, None]], [1 - 4, 2 - 3.5, 6 - 1.5, 0]),
        ({"name": "reinforce_pp"}, [[1, 1], [3, 3]], [-1, -1, 1, 1]),
        ({"name": "reinforce_pp_baseline"}, [[0, 2], [5, 5]], [-math.sqrt(2), math.sqrt(2), 0, 0]),
        ({"name": "rejection_sampling", "quantiles": (0.5, 1)}, [[1, 2, 3, 4, 5], [1, 1]], [0, 0, 1, 1, 1, 0, 0]),
        ({"name": "rejection_sampling", "quantiles": (0.5, 1), "progress": 0.5}, [[1, 2, 3, 4, 5]], [0, 0, 0, 1, 1]),
        (RAW | {"reward_clip": 2}, [[-5, 1, 5]], [-2, 1, 2]),
        (RAW | {"reward_norm": "step"}, [[1], [2], [3]], [-1, 0, 1]),
        (RAW | {"reward_norm": "running", "moments": Moments().including([0, 2, 4])}, [[6]], [2]),
        (RAW | {"reward_norm": "running_scale", "moments": Moments().including([0, 2, 4])}, [[6]], [3]),
        ({"name": "dr_grpo", "advantage_clip": 1.5}, [[1, 2, 6]], [-1.5, -1, 1.5]),
        # Per-token rewards: each token is credited with what is still to come.
        (RAW, [[[1, 0, 2]]], [3, 2, 2]),
        (RAW | {"reward_clip": 1}, [[[100, 0, 0]]], [1, 0, 0]),
        ({}, [[[1, 0], [0, 1 + 1e-7]]], [0, -math.sqrt(0.5), 0, math.sqrt(0.5)]),
        ({"name": "dr_grpo"}, [[[1, 0], [0, 3]]], [-1, -1.5, 1, 1.5]),
        ({"name": "ppo", "gamma": 0.5, "gae_lambda": 1, "whiten_advantages": False}, [[[1, 0, 4]]], [2, 2, 4]),
    ],
)
def test_worked_estimators(settings, rewards, expected):
    assert advantages_of(rewards, **settings) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", sorted(PRESETS.keys() - {"ppo", "reinforce_pp"}))
def test_round_off_in_equal_rewards_is_no_signal(name):
    assert advantages_of([[0.35] * 8, [0.1] * 3], name=name) == [0] * 11
    assert max(map(abs, advantages_of([[0.35] * 7 + [0.95]], name=name))) < 3


@pytest.mark.parametrize(("name", "options"), [("dr_grpo", {"scale_rewards": "none"}), ("rloo", None)])
def test_advantages_equal_trl(llama, tmp_path, name, options):
    shared = {
        "use_cpu": True,
        "bf16": False,
        "max_completion_length": 3,
        "num_generations": 4,
        "beta": 0,
        "report_to": "none",
    }
    kind, settings = (trl.GRPOTrainer, trl.GRPOConfig) if options else (trl.RLOOTrainer, trl.RLOOConfig)
    rewards = [0.5, 2.0, -1.0, 4.0, 1.0, 0.0, 0.0, 3.0]
    trainer = kind(
        llama, lambda **_: rewards, settings(tmp_path, **shared, **options or {}), datasets.Dataset.from_list(ROWS)
    )
    trainer.model.train()
    theirs = trainer._generate_and_score_completions([ROWS[0]] * 4 + [ROWS[1]] * 4)["advantages"]
    assert advantages_of([rewards[:4], rewards[4:]], name=name) == pytest.approx(theirs.tolist(), abs=1e-6)


def test_the_overlong_penalty_equals_trl():
    theirs = trl.rewards.get_soft_overlong_punishment(100, 20)([[0] * n for n in (1, 80, 90, 100)])
    assert (
        [overlong_penalty(n, 100, AlgorithmConfig(name="dapo")) for n in (1, 80, 90, 100)] == theirs == [0, 0, -0.5, -1]
    )


@given(st.lists(st.lists(st.floats(-100, 100), max_size=5), min_size=1, max_size=5))
def test_running_moments_equal_those_of_all_values(steps):
    moments, values = Moments().including([1.0, 2.0]), [1.0, 2.0, *(value for step in steps for value in step)]
    for step in steps:
        moments = moments.including(step)
    assert (moments.mean, moments.deviation) == pytest.approx((fmean(values), stdev(values)), abs=1e-9)


def test_high_entropy_tokens_are_chosen_over_the_whole_step():
    rollouts = [rollout_of([0] * 3, entropy=T(own)) for own in ([5.0, 1.0, 4.0], [2.0, 0.0, 3.0])]
    mark_high_entropy([Group(Prompt([1]), rollouts)], 1 / 3)
    assert [rollout.high_entropy.tolist() for rollout in rollouts] == [[True, False, True], [False] * 3]


def test_rejection_sampling_is_sft_on_the_distinct_best(llama, tmp_path, gradients):
    options = {
        "algorithm__name": "rejection_sampling",
        "rollout__temperature": 1,
        "rollout__top_k": 2,
        "run__max_steps": 1,
    }
    options |= {"rollout__group_size": 12, "rollout__max_new_tokens": 2, "algorithm__quantiles": (0.5, 0.5)}
    lightrft_like.train(
        settings_for(llama, tmp_path, **options), lambda completion_ids: list(map(sum, completion_ids)), ROWS
    )
    samples, model, kept = trajectories(tmp_path), stock_model(llama), set()
    for group in (samples[:12], samples[12:]):
        rewards = T([sample["reward"] for sample in group])
        chosen = [s for s in group if s["reward"] >= rewards.quantile(0.5) and s["reward"] > rewards.min()]
        kept |= {(tuple(s["prompt_ids"]), tuple(s["completion_ids"])) for s in chosen}
    assert 0 < len(kept) < 10
    torch.cat([-stock_logprobs(model, list(prompt), list(ids)) for prompt, ids in kept]).mean().backward()
    assert relative_error(flat(gradients[0].values()), flat(p.grad for p in model.parameters())) < 1e-4


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_learns(llama, tmp_path, name):
    options = {
        "run__max_steps": 20,
        "optim__learning_rate": 1e-2,
        "rollout__group_size": 8,
        "optim__updates_per_step": 2,
    }
    metrics = lightrft_like.train(settings_for(llama, tmp_path, algorithm__name=name, **options), low_ids, ROWS).metrics
    assert fmean(line["reward"] for line in metrics[-3:]) > metrics[0]["reward"] + 0.2


def test_no_presets_gradient_depends_on_ranks_or_micro_batches(llama, tmp_path):
    """Adam's first moment is the gradients' weighted sum. The second update is off-policy, so clips take part."""
    shared = {"path": llama, "run__max_steps": 1, "optim__epochs_per_step": 2, "rollout__prompts_per_step": 3}
    shared |= {"rollout__stop": list("abcdefghijklmnopqrstuvwxyz"), "optim__learning_rate": 1e-3}
    cases = {name: {"algorithm__name": name} for name in PRESETS}
    cases["options"] = {
        "algorithm__entropy_coef": 0.1,
        "algorithm__high_entropy_share": 0.5,
        "algorithm__dual_clip": 1.1,
    }
    cases["options"] |= {"algorithm__correction": "sequence_mask", "rollout__first_token_temperature": 5}
    cases["running"] = {
        "algorithm__name": "rloo",
        "algorithm__reward_norm": "running",
        "algorithm__mask_truncated": True,
    }
    cut = {"strategy__max_tokens_per_batch": 34}
    launch.run_cases(
        2, tmp_path, [shared | case | cut | {"folder": tmp_path / f"{name}-2"} for name, case in cases.items()]
    )
    for name, case in cases.items():
        launch.train_case(**shared, **case, folder=tmp_path / name)
        split, whole = (flat(launch.stored(tmp_path / own, "actor.exp_avg.").values()) for own in (f"{name}-2", name))
        assert whole.any() and relative_error(split, whole) < 2e-3, name


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm__name": "rloo", "rollout__group_size": 1}, "advantage 'leave_one_out'.* at least 2 samples"),
        (
            {"algorithm__name": "ppo", "algorithm__dynamic_sampling": True, "rollout__group_size": 1},
            "dynamic sampling needs",
        ),
        ({"algorithm__name": "gspo", "algorithm__dual_clip": 3}, "dual_clip has no effect with loss 'gspo'"),
        ({"algorithm__name": "gmpo", "algorithm__high_entropy_share": 0.2}, "one ratio for all tokens"),
        ({"algorithm__reward_norm": "running"}, "reward_norm has no effect with advantage 'group'"),
        ({"algorithm__name": "dapo", "algorithm__reference_refresh_every": 5}, "no effect at kl_coef 0"),
        ({"algorithm__replay_groups": 2, "algorithm__correction": "none"}, "earlier weights need one"),
        ({"algorithm__name": "ppo", "algorithm__kl_in": "loss"}, "k1 has no gradient"),
        ({"algorithm__clip_high": 0.3}, "clip_high has no effect with one update a step"),
        ({"rollout__prompt_choice": "pass_rate", "run__max_steps": None}, "set run.max_steps"),
        ({"algorithm__loss": "gpso"}, "Did you mean 'gspo'"),
        ({"algorithm__sft_coef": 0.1}, "without data.mixed"),
        ({"rollout__max_turns": 2}, "without tools or an environment"),
    ],
)
def test_combinations_without_meaning_are_refused(llama, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        lightrft_like.train(settings_for(llama, tmp_path, **settings), low_ids, ROWS)
