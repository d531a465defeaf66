"""Every field of `algorithm` and `rollout` does something; and the state that spans steps resumes exactly."""

import functools
import json
import time

import launch
import pytest
import torch
from helpers import (
    ROWS,
    flat,
    low_ids,
    read_lines,
    relative_error,
    settings_for,
    stock_distribution,
    stock_logprobs,
    stock_model,
    trajectories,
    untimed,
    weights,
)

import lightrft_like
from lightrft_like.config import AlgorithmConfig, RolloutConfig
from lightrft_like.errors import Exhausted, TrainingError, UserError
from lightrft_like.runs.checkpoints import list_checkpoints


def coarse(completion_ids, **_):
    """Often equal within a group."""
    return [float(ids[0] % 5 == 0) for ids in completion_ids]


def doubled(rewards):
    return 2 * (rewards - rewards.mean())


def reinforce(logprobs, advantages):
    return -advantages * logprobs


def powered_loss(logprobs, advantages, power=1):
    return advantages * (-logprobs) ** power


def above(rewards, baseline=0.0):
    return rewards - baseline


class Slow(launch.Hallway):
    begun = False

    def step(self, action):
        time.sleep(0.1 * (not self.begun and sum(action.encode()) % 2))  # about half of the episodes, on any model
        self.begun = True
        return super().step(action)


PPO, STALE, RAW = {"algorithm.name": "ppo"}, {"algorithm.replay_groups": 1}, {"algorithm.advantage": "centred"}
PLAY = {"rollout.environment": "launch:Hallway", "rollout.max_new_tokens": 150, "rollout.max_turn_tokens": 3}
FILTERED = {"algorithm.dynamic_sampling": True, "rewards": "test_options:coarse"}
ADAPTIVE = {"algorithm.kl_target": 1e-4}
BY_RATE = {"rollout.prompt_choice": "pass_rate", "rollout.prompts_per_step": 6}
# field: (another value, the settings under which it matters)
CHANGES = {
    "algorithm.name": ("dr_grpo", {}),
    "algorithm.overlong_buffer": (0.5, {}),
    "algorithm.overlong_penalty": (5, {"algorithm.overlong_buffer": 0.5}),
    "algorithm.reward_norm": ("running", RAW),
    "algorithm.reward_clip": (0.3, {}),
    "algorithm.dynamic_sampling": (True, {"rewards": "test_options:coarse"}),
    "algorithm.max_refills": (1, FILTERED | {"rollout.group_size": 2, "rollout.prompts_per_step": 6}),
    "algorithm.advantage": ("leave_one_out", {}),
    "algorithm.std_epsilon": (0.5, {}),
    "algorithm.quantiles": ((0.1, 0.2), {"algorithm.name": "rejection_sampling"}),
    "algorithm.whiten_advantages": (True, {}),
    "algorithm.advantage_clip": (0.5, {}),
    "algorithm.mask_truncated": (True, {}),
    "algorithm.loss": ("cispo", {}),
    "algorithm.loss_kwargs": ({"power": 2}, {"algorithm.loss": "test_options:powered_loss"}),
    "algorithm.advantage_kwargs": ({"baseline": 0.5}, {"algorithm.advantage": "test_options:above"}),
    "algorithm.clip": (0.01, {"algorithm.clip_high": 0.2}),
    "algorithm.clip_high": (0.01, {}),
    "algorithm.dual_clip": (1.001, {}),
    "algorithm.drift_coef": (1, {}),
    "algorithm.entropy_coef": (0.1, {}),
    "algorithm.high_entropy_share": (0.3, {}),
    "algorithm.sft_coef": (1, {"algorithm.sft_coef": 0.1, "data.mixed": "MIXED"}),
    "algorithm.reduction": ("token_mean", {}),
    "algorithm.replay_groups": (1, {}),
    "algorithm.replay_max_age": (1, STALE | {"algorithm.replay_groups": 3}),
    "algorithm.replay_priority": (50, STALE | RAW),
    "algorithm.correction": ("sequence_mask", STALE),
    "algorithm.correction_limit": (1.01, STALE),
    "algorithm.kl_coef": (1, {}),
    "algorithm.kl_in": ("reward", {}),
    "algorithm.kl_estimator": ("k2", {}),
    "algorithm.kl_target": (1e-4, {"algorithm.kl_coef": 10}),
    "algorithm.kl_horizon": (10, ADAPTIVE),
    "algorithm.reference_refresh_every": (1, {}),
    "algorithm.reference_mix": (1, {"algorithm.reference_refresh_every": 1}),
    "algorithm.gamma": (0.5, PPO),
    "algorithm.gae_lambda": (0.5, PPO),
    "algorithm.value_clip": (1e-6, PPO),
    "algorithm.critic_warmup_steps": (1, PPO),
    "rollout.prompts_per_step": (3, {}),
    "rollout.group_size": (3, {}),
    "rollout.max_new_tokens": (3, {}),
    "rollout.temperature": (0.5, {}),
    "rollout.top_k": (3, {}),
    "rollout.top_p": (0.5, {}),
    "rollout.first_token_temperature": (10, {}),
    "rollout.first_token_top_k": (3, {"rollout.first_token_temperature": 10}),
    "rollout.stop": ([], {}),
    "rollout.eval_temperature": (1, {"data.eval": "MIXED"}),
    "rollout.sync_every": (2, {}),
    "rollout.prompt_choice": ("pass_rate", {"rollout.prompts_per_step": 6}),
    "rollout.pass_reward": (0.3, BY_RATE),
    "rollout.tools": (["test_episodes:add"], {"model.chat_template": "TEMPLATE", "rollout.max_new_tokens": 20}),
    "rollout.environment": ("launch:Hallway", {"rollout.max_new_tokens": 150}),
    "rollout.max_turns": (2, PLAY),
    "rollout.max_turn_tokens": (2, PLAY),
    "rollout.timeout_seconds": (0.05, PLAY | {"rollout.environment": "test_options:Slow"}),
}
# These must leave the result alone. They are tested for what they do below, and in test_external_engines.py.
NEUTRAL = {"engine", "tensor_parallel", "engine_options", "memory_fraction", "cache_gb", "max_logprob_gap"}


def test_the_table_has_every_field():
    fields = [f"algorithm.{name}" for name in AlgorithmConfig.model_fields]
    assert set(CHANGES) == {*fields, *(f"rollout.{name}" for name in RolloutConfig.model_fields.keys() - NEUTRAL)}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    (path := tmp_path_factory.mktemp("mixed") / "rows.json").write_text(json.dumps(ROWS))
    return str(path)


@pytest.fixture(scope="module")
def outcome(llama, mixed, tmp_path_factory):
    from test_episodes import TEMPLATE

    @functools.cache
    def run(settings):
        folder = tmp_path_factory.mktemp("run")
        base = {
            "rewards": "helpers:low_ids",
            "optim.epochs_per_step": 2,
            "run.max_steps": 3,
            "optim.learning_rate": 3e-3,
        }
        base["rollout.stop"] = list("abcdefghijklmnopqrstuvwxyz")
        given = json.loads(settings.replace("MIXED", mixed).replace("TEMPLATE", str(TEMPLATE)))
        result = lightrft_like.train(settings_for(llama, folder, **base | given), data=ROWS)
        return weights(folder), result.metrics[-1].get("eval/reward")

    return lambda settings: run(json.dumps(settings, sort_keys=True))


@pytest.mark.parametrize("field", CHANGES)
def test_changing_a_field_changes_the_result(outcome, field):
    value, context = CHANGES[field]
    (before, score), (after, new_score) = outcome(context), outcome(context | {field: value})
    assert (before - after).abs().max() > 1e-6 or score != new_score


def test_the_cache_size_changes_nothing_and_the_gap_limit_stops_a_run(outcome):
    assert relative_error(outcome({"rollout.cache_gb": 1e-5})[0], outcome({})[0]) < 1e-4
    with pytest.raises(TrainingError, match="max_logprob_gap is 1e-12"):
        outcome({"rollout.max_logprob_gap": 1e-12})


def run(path, folder, reward=low_ids, data=ROWS, **overrides):
    return lightrft_like.train(settings_for(path, folder, **overrides), reward, data).metrics


def test_own_functions_replace_the_advantage_and_the_loss(llama, tmp_path, gradients):
    run(llama, tmp_path / "a", algorithm__advantage="centred", run__max_steps=1)
    run(
        llama,
        tmp_path / "b",
        algorithm__advantage="test_options:doubled",
        algorithm__loss=f"{__file__}:reinforce",
        run__max_steps=1,
    )
    assert relative_error(flat(gradients[1].values()), 2 * flat(gradients[0].values())) < 1e-4
    with pytest.raises(UserError, match="one loss per token"):
        run(llama, tmp_path / "c", algorithm__loss="test_options:summed")


def summed(logprobs):
    return logprobs.sum()


def test_entropy_bonus_fire_and_a_mixed_in_loss_have_their_formulas_gradient(llama, mixed, tmp_path, gradients):
    options = {"algorithm__name": "dr_grpo", "algorithm__entropy_coef": 0.3, "rollout__first_token_temperature": 4}
    options |= {"algorithm__sft_coef": 0.5, "data__mixed": mixed, "data__rows_per_step": 6, "run__max_steps": 1}
    (line,) = run(llama, tmp_path / "rl", **options)
    lightrft_like.sft(settings_for(llama, tmp_path / "sft", True, run__max_steps=None), ROWS)
    model, samples, loss = stock_model(llama), trajectories(tmp_path / "rl"), 0
    for sample in samples:
        advantage = (
            sample["reward"] - sum(other["reward"] for other in samples if other["group"] == sample["group"]) / 4
        )
        given = model, sample["prompt_ids"], sample["completion_ids"]
        logprobs, distribution = stock_logprobs(*given), stock_distribution(*given)
        values, ids = distribution[0].detach().topk(16)
        drawn = (values / 4).softmax(0)[ids == sample["completion_ids"][0]]
        weights = torch.cat([logprobs[:1].detach().exp() / drawn, torch.ones(len(logprobs) - 1)])
        loss += (-advantage * (weights * logprobs).sum() + 0.3 * (distribution.exp() * distribution).sum()) / (8 * 6)
    loss.backward()
    expected = flat(p.grad for p in model.parameters()) + 0.5 * flat(gradients[1].values())
    assert relative_error(flat(gradients[0].values()), expected) < 1e-4
    assert line["logprob_gap"] < 1e-5


def test_a_reward_may_be_given_per_token(llama, tmp_path):
    def dense(completion_ids):
        return [[float(token < 100) for token in ids] for ids in completion_ids]

    metrics = run(llama, tmp_path / "a", dense, run__max_steps=10, optim__learning_rate=1e-2, rollout__group_size=8)
    assert all(s["reward"] == sum(token < 100 for token in s["completion_ids"]) for s in trajectories(tmp_path / "a"))
    assert metrics[-1]["reward"] > metrics[0]["reward"] + 1
    with pytest.raises(UserError, match="returned 9 numbers for"):
        run(llama, tmp_path / "b", lambda completions: [[0] * 9] * len(completions))


def test_dynamic_sampling_refills_with_new_prompts_and_gives_up_saved(llama, tmp_path):
    def some_rows(completion_ids, answer, trainer_state):
        pairs = zip(low_ids(completion_ids), answer, strict=True)
        return [reward if own == "3" and trainer_state.global_step == 0 else 1.0 for reward, own in pairs]

    with pytest.raises(Exhausted, match=r"each of 18 groups all rewards were equal \(1 on average\)"):
        run(llama, tmp_path, some_rows, algorithm__name="dapo", data__shuffle=False)
    (line,) = read_lines(tmp_path / "metrics.jsonl")
    assert (line["groups_kept"], line["groups_sampled"]) == (2, 12)
    assert [sample["row"] for sample in trajectories(tmp_path)[::4]] == [*range(6)] * 2
    assert len({tuple(sample["completion_ids"]) for sample in trajectories(tmp_path)}) == 48
    assert len(list_checkpoints(tmp_path / "checkpoints")) == 1


def test_between_syncs_samples_come_from_the_last_synced_weights(llama, tmp_path):
    metrics = run(llama, tmp_path, rollout__sync_every=3, run__max_steps=4, optim__learning_rate=1e-2)
    assert [line["staleness"] for line in metrics] == [0, 1, 2, 0]
    assert [line["logprob_gap"] is None for line in metrics] == [False, True, True, False]
    assert metrics[2]["importance_ess"] < 0.99 < metrics[3]["importance_ess"]
    model, early = stock_model(llama), [sample for sample in trajectories(tmp_path) if sample["step"] == 1]
    assert len(early) == 24
    for sample in early:
        assert sample["logprobs"] == pytest.approx(
            stock_logprobs(model, sample["prompt_ids"], sample["completion_ids"]).tolist(), abs=1e-4
        )


def test_replay_keeps_to_its_age_limit(llama, tmp_path):
    metrics = run(llama, tmp_path, algorithm__replay_groups=99, algorithm__replay_max_age=2, run__max_steps=4)
    assert [line["staleness"] for line in metrics] == [0, 0.5, 1, 1]


def test_prompts_that_are_always_solved_are_mostly_skipped(llama, tmp_path):
    def half_on_one_row(completions, answer):
        return [float(own != "3" or index % 2) for index, own in enumerate(answer)]

    run(
        llama,
        tmp_path,
        half_on_one_row,
        rollout__prompt_choice="pass_rate",
        run__max_steps=18,
        rollout__max_new_tokens=1,
    )
    later = [sample["row"] for sample in trajectories(tmp_path) if sample["step"] > 3]
    assert later.count(5) > 0.5 * len(later) and len(set(later)) > 2


@pytest.mark.parametrize("lora", [0, 2])
def test_a_reference_that_takes_the_actors_weights_has_no_distance_to_it(llama, tmp_path, lora):
    options = {"algorithm__reference_refresh_every": 2, "algorithm__reference_mix": 1, "model__lora_rank": lora}
    kls = [line["kl"] for line in run(llama, tmp_path, run__max_steps=4, **options)]
    assert kls[0] == kls[2] == 0 and min(kls[1], kls[3]) > 1e-6


def everything(mixed):
    return {
        "algorithm__advantage": "centred", "algorithm__reward_norm": "running", "algorithm__replay_groups": 2,
        "algorithm__dynamic_sampling": True, "algorithm__reference_refresh_every": 2, "algorithm__sft_coef": 0.1,
        "data__mixed": mixed, "data__rows_per_step": 2, "rollout__sync_every": 2, "rollout__prompt_choice": "pass_rate",
        "rollout__pass_reward": 0.4, "run__max_steps": 5,
    }  # fmt: skip


PICTURES = {
    "data": "media",
    "rollout__environment": "launch:Hallway",
    "rollout__max_new_tokens": 200,
    "rollout__max_turn_tokens": 3,
}


@pytest.mark.parametrize("episodes", [False, True])
def test_all_state_across_steps_resumes_bit_for_bit(llama, media_model, mixed, tmp_path, episodes):
    case = everything(mixed) | ({"path": media_model("qwen2.5-vl"), **PICTURES} if episodes else {"path": llama})
    launch.train_case(**case, folder=tmp_path / "whole")
    for steps in range(1, 6):
        launch.train_case(**case | {"run__max_steps": steps}, folder=tmp_path / "cut")
    assert untimed(tmp_path / "cut") == untimed(tmp_path / "whole")
    assert torch.equal(weights(tmp_path / "cut"), weights(tmp_path / "whole"))


FSDP, ZERO = {"strategy__name": "fsdp"}, {"strategy__name": "deepspeed"}
LORA = {"model__lora_rank": 2}


@pytest.mark.parametrize(
    "variants",
    [
        [(FSDP, PICTURES)],
        pytest.param(
            [(ZERO, {}), (ZERO, LORA), (FSDP, LORA), (ZERO | {"strategy__zero_stage": 2}, LORA)], marks=pytest.mark.full
        ),
    ],
)
def test_that_state_moves_between_two_sharded_ranks_and_one_process(media_model, mixed, tmp_path, variants):
    shared = everything(mixed) | {"path": media_model("qwen2.5-vl"), "optim__learning_rate": 1e-4}
    cases = [shared | own | strategy | {"folder": tmp_path / str(n)} for n, (strategy, own) in enumerate(variants)]
    launch.run_cases(2, tmp_path, [case | {"run__max_steps": steps} for case in cases for steps in (3, 4)])
    for number, (_, own) in enumerate(variants):
        for name in (str(number), f"{number}-whole"):
            launch.train_case(**shared | own, folder=tmp_path / name)
        moved, whole = (untimed(tmp_path / name) for name in (str(number), f"{number}-whole"))
        for key in ("reward", "staleness", "kl", "grad_norm", "sft_loss"):
            assert [line[key] for line in moved] == pytest.approx([line[key] for line in whole], rel=2e-2, abs=1e-8), (
                key
            )
