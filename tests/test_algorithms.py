"""The formulas, against examples worked by hand."""

import math
from types import SimpleNamespace

import pytest
import torch
from helpers import random_groups, rollout_of
from hypothesis import given
from hypothesis import strategies as st

from lightrft_like.algorithms.advantages import gae
from lightrft_like.algorithms.kl import KLController, estimate_kl
from lightrft_like.algorithms.losses import policy_loss, token_weights, value_loss
from lightrft_like.algorithms.schedule import rate_factor
from lightrft_like.config import AlgorithmConfig, OptimConfig, RolloutConfig
from lightrft_like.data.types import Group, Prompt
from lightrft_like.experience.advantages import AdvantageEstimator
from lightrft_like.experience.replay_buffer import ReplayBuffer
from lightrft_like.models.batching import rollouts_of
from lightrft_like.trainers.sampling import SampleQuota

T = torch.tensor


def assign_credit(groups, config, kl_coef):
    AdvantageEstimator(config, 100).compute(groups, kl_coef)


def group_advantages(rewards, epsilon):
    group = Group(Prompt([1]), [rollout_of([5], reward=reward) for reward in rewards])
    assign_credit([group], AlgorithmConfig(std_epsilon=epsilon), 0.0)
    return [rollout.advantages.item() for rollout in group.rollouts]


def test_group_advantages_use_the_unbiased_deviation():
    assert group_advantages([1, 2, 3], 1e-6) == pytest.approx([-1, 0, 1], abs=2e-6)


def test_an_unscored_sample_stays_out_of_the_baseline():
    deviation = math.sqrt(1 / 3)
    expected = [1 / 3 / deviation, 0, -2 / 3 / deviation, 1 / 3 / deviation]
    assert group_advantages([1, None, 0, 1], 1e-9) == pytest.approx(expected)


@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1] * 3, [1.0], [None, 2.0], [None, None]])
def test_a_group_without_differences_has_exactly_no_advantage(rewards):
    assert group_advantages(rewards, 1e-6) == [0] * len(rewards)


@given(st.lists(st.floats(-1e3, 1e3), min_size=2, max_size=16))
def test_group_advantages_are_centred_and_bounded(rewards):
    advantages = group_advantages(rewards, 1e-6)
    assert sum(advantages) == pytest.approx(0, abs=1e-5)
    assert max(map(abs, advantages)) <= math.sqrt(len(rewards)) + 1e-6


def test_gae_worked_example():
    # deltas: 0 + 0.9 * 0.4 - 0.5 = -0.14 and 1 - 0.4 = 0.6
    advantages, returns = gae(T([0.0, 1.0]), T([0.5, 0.4]), 0.9, 0.5)
    assert advantages.tolist() == pytest.approx([-0.14 + 0.45 * 0.6, 0.6])
    assert returns.tolist() == pytest.approx([0.63, 1.0])


def test_credit_passes_over_untrained_tokens():
    rollout = rollout_of([5] * 5, reward=1.0, values=torch.zeros(3))
    rollout.mask = T([1, 1, 0, 0, 1], dtype=torch.bool)
    config = AlgorithmConfig(name="ppo", gamma=0.5, gae_lambda=1, kl_coef=0, whiten_advantages=False)
    assign_credit([Group(Prompt([1]), [rollout])], config, 0.0)
    assert rollout.advantages.tolist() == [0.25, 0.5, 1.0]


def test_groups_with_the_same_prompt_stay_apart():
    groups = [Group(Prompt([1]), [rollout_of([5], reward=reward) for _ in range(2)]) for reward in (1.0, 0.0)]
    assign_credit(groups, AlgorithmConfig(), 0.04)
    assert not any(rollout.advantages.any() for rollout in rollouts_of(groups))


def test_kl_in_the_reward_is_charged_from_each_token_onward():
    arrays = {"old_logprobs": T([-1.0, -1.0]), "reference_logprobs": T([-2.0, -4.0])}
    group = Group(Prompt([1]), [rollout_of([5, 5], reward=1.0, **arrays) for _ in range(2)])
    assign_credit([group], AlgorithmConfig(kl_in="reward", kl_estimator="k1"), 0.1)
    assert group.rollouts[0].advantages.tolist() == pytest.approx([-0.4, -0.3])


def test_kl_estimators():
    values = [estimate_kl(T(-1.0), T(-1.5), name).item() for name in ("k1", "k2", "k3")]
    assert values == pytest.approx([0.5, 0.125, math.exp(-0.5) - 0.5])


@pytest.mark.parametrize("estimator", ["k1", "k2", "k3"])
def test_extreme_ratios_leave_the_gradient_finite(estimator):
    logprobs, other = T([200.0, -200.0, 200.0, 200.0], requires_grad=True), torch.zeros(4)
    loss = policy_loss(logprobs, other, T([1.0, 1.0, -1.0, 0.0]), [4], AlgorithmConfig())[0] + estimate_kl(
        logprobs, other, estimator
    )
    (loss * T([1.0, 1.0, 1.0, 0.0])).sum().backward()
    assert logprobs.grad.isfinite().all()


def test_the_policy_loss_clips_on_the_pessimistic_side_only():
    losses, clipped = policy_loss(
        T([1.5, 1.5, 0.5, 0.5]).log(), torch.zeros(4), T([1.0, -1.0, 1.0, -1.0]), [4], AlgorithmConfig()
    )
    assert losses.tolist() == pytest.approx([-1.2, 1.5, -0.5, 0.8])
    assert clipped.tolist() == [True, False, False, True]


def test_the_value_loss_takes_the_worse_of_clipped_and_free():
    arguments = T([1.0, 1.0]), torch.zeros(2), T([1.0, -1.0])
    assert value_loss(*arguments, 0.2).tolist() == pytest.approx([0.32, 2.0])
    assert value_loss(*arguments, None).tolist() == pytest.approx([0.0, 2.0])


def test_reductions_of_responses_with_1_and_9_tokens():
    assert token_weights([1, 9], "token_mean", 20)[0] == pytest.approx(0.1)
    assert token_weights([1, 9], "sequence_mean", 20) == pytest.approx([0.5, 1 / 18])
    assert token_weights([1, 9], "constant", 20) == pytest.approx([1 / 40] * 2)


def next_kl_coef(coef, kl, samples, config):
    controller = KLController(config)
    controller.coef = coef
    controller.update(kl, samples, step=1)
    return controller.coef


def test_the_kl_controller():
    adaptive = AlgorithmConfig(kl_target=0.1, kl_horizon=100)
    assert [next_kl_coef(1.0, kl, 50, adaptive) for kl in (0.0, 0.11, 5.0)] == pytest.approx([0.9, 1.05, 1.1])
    assert next_kl_coef(1.0, 0.0, 10**6, adaptive) > 0
    assert next_kl_coef(1.0, 5.0, 50, AlgorithmConfig()) == 1.0


@pytest.mark.parametrize(
    ("schedule", "after"), [("constant", [1, 1, 1]), ("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25])]
)
def test_schedules(schedule, after):
    config = OptimConfig(schedule=schedule, warmup_steps=2)
    assert [rate_factor(step, 5, config) for step in range(1, 6)] == pytest.approx([0.5, 1, *after])


@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 7), st.integers(1, 3))
def test_each_epoch_holds_every_sample_once(prompts, size, updates, epochs):
    groups = random_groups([(2, [1] * size)] * prompts)
    buffer = ReplayBuffer(AlgorithmConfig(), OptimConfig(updates_per_step=updates, epochs_per_step=epochs), seed=0)
    batches = [rollouts_of(batch) for batch in buffer.minibatches(groups, step=1)]
    assert len(batches) == min(updates, prompts * size) * epochs
    assert max(map(len, batches)) - min(map(len, batches)) <= 1
    assert sorted(id(r) for batch in batches for r in batch) == sorted(map(id, rollouts_of(groups) * epochs))


@pytest.mark.parametrize(("useful", "sizes"), [(8, [2, 2, 2, 2]), (5, [2, 1, 1, 1]), (1, [1, 0, 0, 0])])
def test_dynamic_sampling_shares_its_groups_evenly_among_the_steps_of_a_sync(useful, sizes):
    quota = SampleQuota(AlgorithmConfig(dynamic_sampling=True), RolloutConfig(prompts_per_step=2, sync_every=4))
    groups = [
        Group(Prompt([1]), [rollout_of([5], reward=0.0), rollout_of([6], reward=float(i < useful))]) for i in range(8)
    ]
    quota.add(groups, [])
    batches = quota.batches(1, SimpleNamespace(pass_ended=False))
    assert [len(batch.groups) for batch in batches] == sizes
    assert [group for batch in batches for group in batch.groups] == groups[:useful]
    assert sum(batch.metrics["groups_sampled"] for batch in batches) == 8
