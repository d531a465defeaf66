"""Whole runs on a tiny model: the update, the output folder and resuming."""

import json
import logging
import os
from types import SimpleNamespace

import pytest
import tiny
import torch
import transformers
from helpers import (
    ROWS,
    flat,
    low_ids,
    relative_error,
    settings_for,
    stock_logprobs,
    stock_model,
    trajectories,
    untimed,
    weights,
)

import lightrft_like
from lightrft_like import TrainingError, UserError
from lightrft_like.engines.sampling import Sample
from lightrft_like.strategies.ddp import Replicated

PPO = {"algorithm__name": "ppo", "algorithm__kl_target": 0.01, "algorithm__kl_horizon": 8}


def train(path, folder, reward=low_ids, eval_data=None, **overrides):
    return lightrft_like.train(settings_for(path, folder, **overrides), [reward], ROWS, eval_data)


@pytest.mark.parametrize("budget", [30, 4000])
def test_grpo_equals_the_paper_written_out_on_stock_modules(llama, tmp_path, budget):
    options = {"optim__weight_decay": 0.1, "optim__betas": [0.8, 0.9], "optim__max_grad_norm": 0.5}
    options |= {"rollout__temperature": 0.8, "rollout__stop": list("abcdefghijklmnopqrstuvwxyz"), "run__max_steps": 3}
    result = train(llama, tmp_path, algorithm__kl_coef=0.5, strategy__max_tokens_per_batch=budget, **options)
    model, reference = stock_model(llama), stock_model(llama)
    decays = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(decays, lr=1e-3, betas=(0.8, 0.9))
    for line in result.metrics:
        samples = [sample for sample in trajectories(tmp_path) if sample["step"] == line["step"]]
        rewards = torch.tensor([sample["reward"] for sample in samples]).view(2, 4)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
        for sample, advantage in zip(samples, advantages.flatten(), strict=True):
            now, base = (
                stock_logprobs(m, sample["prompt_ids"], sample["completion_ids"], 0.8) for m in (model, reference)
            )
            kl = (base.detach() - now).exp() - (base.detach() - now) - 1
            ((-(now - now.detach()).exp() * advantage + 0.5 * kl).mean() / 8).backward()
        assert line["grad_norm"] == pytest.approx(
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item(), rel=1e-4
        )
        optimizer.step()
        optimizer.zero_grad()
    start = flat(reference.parameters())
    assert (
        relative_error(flat(stock_model(result.model_dir).parameters()) - start, flat(model.parameters()) - start)
        < 1e-3
    )


def test_ppo_equals_the_paper_written_out_on_stock_modules(llama, tmp_path, gradients):
    train(llama, tmp_path, algorithm__name="ppo", algorithm__gamma=0.9, algorithm__gae_lambda=0.5, run__max_steps=1)
    model, samples = stock_model(llama), trajectories(tmp_path)
    # At the start the values and the KL are 0, so GAE is the reward decayed by gamma * lambda per token.
    returns = flat(s["reward"] * 0.45 ** torch.arange(len(s["completion_ids"])).flip(0) for s in samples)
    logprobs = flat(stock_logprobs(model, s["prompt_ids"], s["completion_ids"]) for s in samples)
    (-logprobs * (returns - returns.mean()) / returns.std(correction=0)).mean().backward()
    critic, actor = gradients
    assert relative_error(flat(actor.values()), flat(p.grad for p in model.parameters())) < 1e-4
    assert critic["value.bias"].item() == pytest.approx(-returns.mean().item(), rel=1e-5)


def test_loss_and_gradient_equal_trl_on_one_batch(llama, tmp_path, gradients):
    import datasets
    import trl

    moved = tiny.randomise(stock_model(llama), seed=1)
    frozen = Replicated.frozen

    def with_moved_reference(self, module):
        module.backbone.model.load_state_dict(moved.state_dict())
        return frozen(self, module)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Replicated, "frozen", with_moved_reference)
        options = {"rollout__temperature": 0.8, "rollout__stop": list("abcdefghijklmnopqrstuvwxyz")}
        (line,) = train(llama, tmp_path / "ours", algorithm__std_epsilon=1e-4, run__max_steps=1, **options).metrics
    samples, theirs = trajectories(tmp_path / "ours"), []
    assert len({len(sample["completion_ids"]) for sample in samples}) > 1

    class KeepGradient(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            theirs.extend(p.grad.clone() for p in model.parameters())

    trainer = trl.GRPOTrainer(
        model=llama,
        reward_funcs=low_ids,
        train_dataset=datasets.Dataset.from_list(ROWS[:2]),
        rollout_func=lambda *_: {k: [s[k] for s in samples] for k in ("prompt_ids", "completion_ids", "logprobs")},
        callbacks=[KeepGradient()],
        args=trl.GRPOConfig(
            output_dir=tmp_path / "trl", use_cpu=True, bf16=False, max_steps=1, num_generations=4, beta=0.04,
            per_device_train_batch_size=8, temperature=0.8, loss_type="grpo", use_bias_correction_kl=False,
            max_grad_norm=0, save_strategy="no", report_to="none",
        ),
    )  # fmt: skip
    trainer.ref_model.load_state_dict(moved.state_dict())
    assert line["loss"] == pytest.approx(trainer.train().training_loss, rel=1e-4)
    assert line["loss"] > 0.01
    assert relative_error(flat(gradients[0].values()), flat(theirs)) < 1e-4


def test_skipping_samples_without_advantage_keeps_the_gradient(llama, tmp_path, gradients):
    def one_flat_group(completion_ids, **_):
        return [0.35] * 4 + low_ids(completion_ids[4:])

    # At step 1 the KL term has no gradient, but it keeps every sample in the update.
    for coefficient in (0, 0.04):
        train(llama, tmp_path / str(coefficient), one_flat_group, algorithm__kl_coef=coefficient, run__max_steps=1)
    assert relative_error(flat(gradients[0].values()), flat(gradients[1].values())) < 1e-5


@pytest.mark.parametrize("options", [{}, {"algorithm__name": "ppo", "optim__critic_learning_rate": 1e-3}])
def test_the_reward_rises(llama, tmp_path, options):
    sizes = {"run__max_steps": 25, "optim__learning_rate": 5e-3, "rollout__group_size": 8, "optim__updates_per_step": 2}
    metrics = train(llama, tmp_path, **sizes, **options).metrics
    assert sum(line["reward"] for line in metrics[-5:]) / 5 > sum(line["reward"] for line in metrics[:5]) / 5 + 0.2


def test_the_critic_can_be_another_model_with_the_same_tokenizer(llama, text_model, media_model, tmp_path, gradients):
    train(llama, tmp_path / "a", algorithm__name="ppo", model__critic_path=text_model("gpt2-learned-positions"))
    assert "transformer.wpe.weight" in gradients[0]
    with pytest.raises(UserError, match="same tokenizer"):
        train(llama, tmp_path / "b", algorithm__name="ppo", model__critic_path=media_model("llava"))


def test_dropout_is_off(text_model, tmp_path):
    options = {"optim__learning_rate": 0, "optim__epochs_per_step": 2, "model__gradient_checkpointing": True}
    line = train(text_model("phi-head-bias"), tmp_path, **options).metrics[-1]
    assert (line["kl"], line["clip_fraction"]) == (0, 0)


def test_the_actor_rests_while_the_critic_warms_up(llama, tmp_path):
    result = train(llama, tmp_path, algorithm__name="ppo", algorithm__critic_warmup_steps=2)
    assert torch.equal(flat(stock_model(result.model_dir).parameters()), flat(stock_model(llama).parameters()))
    assert all(line["critic_grad_norm"] > 0 for line in result.metrics)


def test_bf16_compute_keeps_small_updates_and_exact_frequencies(llama, tmp_path):
    result = train(llama, tmp_path, model__precision="bf16", optim__learning_rate=1e-6, run__max_steps=1)
    change = flat(stock_model(result.model_dir).parameters()) - flat(stock_model(llama).parameters())
    assert change.abs().median().item() == pytest.approx(1e-6, rel=0.05)
    assert result.metrics[0]["kl"] == 0
    assert 1e-4 < result.metrics[0]["logprob_gap"] < 0.05


def test_the_output_folder_keeps_the_contract(llama, tmp_path):
    def first_only(answer, **_):
        return [float(a == "0") for a in answer]

    result = train(llama, tmp_path / "a", first_only, ROWS[:5], run__max_steps=None, rollout__prompts_per_step=4)
    assert [line["step"] for line in result.metrics] == [0, 1, 2]
    assert [(line["eval/reward"], line["eval/count"]) for line in result.metrics[::2]] == [(0.2, 5)] * 2
    samples = trajectories(tmp_path / "a")
    assert sorted(sample["row"] for sample in samples) == sorted([*range(6)] * 4)
    for line in result.metrics[1:]:
        assert {"reward", "reward/first_only", "kl", "entropy", "grad_norm", "logprob_gap", "step_seconds"} <= set(line)
        assert line["completion_tokens"] == sum(len(s["logprobs"]) for s in samples if s["step"] == line["step"])
    assert all(sample["rewards"] == {"first_only": sample["row"] == 0} for sample in samples)
    assert transformers.AutoTokenizer.from_pretrained(result.model_dir).chat_template == tiny.TEMPLATE
    assert (
        stock_model(result.model_dir).generation_config.eos_token_id
        == stock_model(llama).generation_config.eos_token_id
    )


def test_samples_differ_by_seed_step_and_place(llama, tmp_path):
    for seed in (0, 1):
        lightrft_like.train(settings_for(llama, tmp_path / str(seed), run__seed=seed), [low_ids], ROWS[:1])
    samples = trajectories(tmp_path / "0") + trajectories(tmp_path / "1")
    assert len({tuple(sample["completion_ids"]) for sample in samples}) == 32


def failing_at(step):
    failure = SimpleNamespace(step=step)  # a captured number would count as part of the reward's code

    def low_ids_until(completion_ids, trainer_state, **_):
        if trainer_state.global_step + 1 == failure.step and len(completion_ids) > 2:  # not in an evaluation
            raise ZeroDivisionError("from the reward")
        return low_ids(completion_ids)

    return low_ids_until


@pytest.mark.parametrize("save_every", [1, 4])
def test_a_run_interrupted_at_every_step_equals_an_unbroken_one(llama, tmp_path, save_every):
    options = {**PPO, "algorithm__critic_warmup_steps": 1, "optim__schedule": "cosine", "optim__updates_per_step": 3}
    options |= {"run__max_steps": 6, "run__save_every": save_every, "run__eval_every": 2, "eval_data": ROWS[:2]}
    train(llama, tmp_path / "whole", failing_at(0), **options)
    for step in range(1, 7):
        with pytest.raises(ZeroDivisionError, match="from the reward"):
            train(llama, tmp_path / "broken", failing_at(step), **options)
    for _ in range(2):  # the second time there is nothing left to do
        train(llama, tmp_path / "broken", failing_at(0), **options)
        assert untimed(tmp_path / "broken") == untimed(tmp_path / "whole")
        assert trajectories(tmp_path / "broken") == trajectories(tmp_path / "whole")
        assert torch.equal(weights(tmp_path / "broken"), weights(tmp_path / "whole"))


def test_a_save_that_fails_at_any_file_leaves_the_last_checkpoint(llama, tmp_path, monkeypatch):
    options = {"run__keep_checkpoints": 1, "run__save_every": 1, "run__save_trajectories": False}
    train(llama, tmp_path / "whole", **options)
    train(llama, tmp_path / "broken", run__max_steps=1, **options)
    fsync, failures = os.fsync, 0
    while not (tmp_path / "broken/checkpoints/step-000002").exists():
        allowed = iter(range(failures))

        def full_disk(descriptor, allowed=allowed):
            if next(allowed, None) is None:
                raise OSError(28, "No space left on device")
            fsync(descriptor)

        with monkeypatch.context() as patch, pytest.raises((OSError, TrainingError), match="No space left"):
            patch.setattr(os, "fsync", full_disk)
            train(llama, tmp_path / "broken", **options)
        assert (tmp_path / "broken/checkpoints/step-000001/state.json").exists()
        failures += 1
    train(llama, tmp_path / "broken", **options)
    assert failures > 5
    assert torch.equal(weights(tmp_path / "broken"), weights(tmp_path / "whole"))


def test_what_cannot_be_resumed_is_refused_and_left_alone(llama, tmp_path):
    train(llama, tmp_path)
    before = untimed(tmp_path)
    with pytest.raises(UserError, match=r"(?s)rollout.temperature: was 1.0, is now 0.5.*run.seed"):
        train(llama, tmp_path, rollout__temperature=0.5, run__seed=1)
    with pytest.raises(UserError, match="have changed"):
        lightrft_like.train(settings_for(llama, tmp_path), [low_ids], ROWS[::-1])
    with pytest.raises(UserError, match="already past"):
        train(llama, tmp_path, run__max_steps=1)
    state = tmp_path / "checkpoints/step-000002/state.json"
    state.write_text(json.dumps({**json.loads(state.read_text()), "format_version": 99}))
    with pytest.raises(UserError, match="format is 99"):
        train(llama, tmp_path)
    assert untimed(tmp_path) == before


def test_a_folder_with_someone_elses_files_is_refused(llama, tmp_path):
    (tmp_path / "model").mkdir()
    with pytest.raises(UserError, match="would overwrite"):
        train(llama, tmp_path)


def test_an_engine_that_disagrees_stops_the_run_before_the_update(llama, tmp_path, monkeypatch, gradients):
    rollout = Sample.rollout

    def offset(self):
        self.logprobs = [logprob - 0.05 for logprob in self.logprobs]
        return rollout(self)

    monkeypatch.setattr(Sample, "rollout", offset)
    with pytest.raises(TrainingError, match=r"differ from the trainer's by 0\.05"):
        train(llama, tmp_path)
    assert not gradients


@pytest.mark.parametrize("preset", ["grpo", "ppo"])
def test_lasting_failure_to_score_stops_the_run(llama, tmp_path, preset):
    with pytest.raises(TrainingError, match="every reward was None"):
        train(llama, tmp_path, lambda prompts, **_: [None] * len(prompts), run__max_steps=9, algorithm__name=preset)
    assert [line["unscored"] for line in untimed(tmp_path)] == [8, 8]


def test_a_constant_reward_and_truncated_sampling_are_warned_of(llama, tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        train(llama, tmp_path, lambda prompts, **_: [1] * len(prompts), run__max_steps=5, rollout__top_k=5)
    assert "has not varied" in caplog.text
    assert "narrower distribution" in caplog.text


def test_sft_equals_stock_cross_entropy_and_learns(llama, tmp_path, gradients):
    settings = settings_for(llama, tmp_path, True, data__rows_per_step=6, run__max_steps=30, optim__learning_rate=1e-2)
    rows = [{**row, "answer": row["answer"] * (1 + index)} for index, row in enumerate(ROWS)]
    metrics = lightrft_like.sft(settings, rows, rows).metrics
    model, encode = stock_model(llama), lambda text: tiny.make_tokenizer().encode(text, add_special_tokens=False)
    pairs = [(f"<s><|turn|>user\n{r['prompt']}<|end|>\n<|turn|>assistant\n", f"{r['answer']}<|end|>") for r in rows]
    loss = -flat(stock_logprobs(model, encode(prompt), encode(answer)) for prompt, answer in pairs).mean()
    loss.backward()
    assert [metrics[0]["eval/loss"], metrics[1]["loss"]] == pytest.approx([loss.item()] * 2)
    assert relative_error(flat(gradients[0].values()), flat(p.grad for p in model.parameters())) < 1e-4
    assert metrics[-1]["eval/loss"] < loss.item() / 4
