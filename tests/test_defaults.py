"""Defaults that come from the command and the preset, and what a run at those defaults does."""

import json

import pytest
import tiny
import torch
import yaml
from helpers import ROWS, flat, low_ids, relative_error, settings_for, stock_distribution, stock_model, trajectories

import lightrft_like
from lightrft_like import UserError, load_config
from lightrft_like.cli import main
from lightrft_like.config.algorithm import PRESETS
from lightrft_like.config.commands import for_command
from lightrft_like.config.defaults import keeping_defaults, with_defaults
from lightrft_like.config.loading import load
from lightrft_like.config.sweep import SweepConfig
from lightrft_like.errors import Interrupted
from lightrft_like.trainers.updates import Updater

CLIPPING_PRESETS = {"dapo", "gspo", "gmpo", "cispo", "cpgd"}


def config_of(**overrides):
    return load_config({"model": {"path": "m"}}, {key.replace("__", "."): value for key, value in overrides.items()})


def stored_config(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


def test_only_the_presets_that_need_them_get_several_updates():
    updates = {name: with_defaults(config_of(algorithm=name), "train").optim.updates_per_step for name in PRESETS}
    assert updates == {name: 4 if name in CLIPPING_PRESETS else 1 for name in PRESETS}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"algorithm__loss": "gspo"}, 4),
        ({"algorithm": "gspo", "optim__updates_per_step": 1}, 1),
        ({"algorithm": "gspo", "optim__epochs_per_step": 2}, 1),
        ({"algorithm": "gspo", "rollout__prompts_per_step": 1, "rollout__group_size": 2}, 2),
        ({"algorithm__name": "dapo", "algorithm__clip_high": 0.3}, 4),
    ],
)
def test_the_number_of_updates_follows_the_other_settings(settings, expected):
    config = with_defaults(config_of(**settings), "train")
    config.check()
    assert config.optim.updates_per_step == expected


def test_a_given_value_stands_even_if_it_is_the_fields_own_default():
    given = config_of(model__lora_rank=4, optim__learning_rate=1e-6, rollout__max_new_tokens=128)
    config = with_defaults(load_config(given), "train", context=4096)
    assert (config.optim.learning_rate, config.rollout.max_new_tokens) == (1e-6, 128)


def test_defaults_can_be_applied_again_for_another_command():
    config = with_defaults(with_defaults(config_of(), "sft"), "dpo")
    assert config.optim.learning_rate == 1e-6


@pytest.mark.parametrize(
    ("context", "prompt_tokens", "expected"),
    [(None, None, 1024), (32768, None, 1024), (512, None, 256), (2048, 1900, 148), (2048, 100, 1024)],
)
def test_the_response_limit_fits_the_context(context, prompt_tokens, expected):
    config = with_defaults(config_of(data__max_prompt_tokens=prompt_tokens), "train")
    assert with_defaults(config, "train", context).rollout.max_new_tokens == expected


def test_a_sweeps_trials_get_the_defaults_of_their_own_settings_unless_it_began_with_others():
    tree = load(SweepConfig, {"model": {"path": "m"}, "sweep": {"space": {"run.seed": [1]}}}).run_tree()
    trial = load_config(tree, {"algorithm.name": "gspo", "model.lora_rank": 4})
    optim = with_defaults(keeping_defaults(trial, load_config(tree)), "train").optim
    assert (optim.learning_rate, optim.updates_per_step) == (1e-5, 4)
    spelled_out = load_config(config_of().model_dump(mode="json"))
    optim = with_defaults(keeping_defaults(trial, spelled_out), "train").optim
    assert (optim.learning_rate, optim.updates_per_step) == (1e-6, 1)


@pytest.mark.parametrize(
    ("command", "lora_rank", "rate"), [("sft", 0, 2e-5), ("sft", 4, 2e-4), ("dpo", 4, 1e-5), ("reward", 0, 2e-5),
                                       ("ilql", 0, 5e-5)]
)  # fmt: skip
def test_the_command_line_trains_at_the_commands_rate_and_stores_it(llama, tmp_path, command, lora_rank, rate):
    if command in ("dpo", "reward"):
        rows = [{"prompt": row["prompt"], "chosen": "yes", "rejected": "no"} for row in ROWS]
    else:
        rows = [{"prompt": row["prompt"], "completion": "yes", "reward": int(row["answer"])} for row in ROWS]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    flags = {"model.path": llama, "model.lora_rank": lora_rank, "run.output_dir": tmp_path / "run"}
    flags |= {"data.train": tmp_path / "rows.json", "data.eval": tmp_path / "rows.json"}
    assert main([command, *(f"--{key}={value}" for key, value in flags.items())]) == 0
    before, after = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert after["learning_rate"] == stored_config(tmp_path / "run")["optim"]["learning_rate"] == rate
    assert after["eval/loss"] < before["eval/loss"]


def test_help_gives_the_commands_own_default(capsys):
    with pytest.raises(SystemExit):
        main(["sft", "--help"])
    assert "--optim.learning_rate <number ≥ 0>  (default: 2e-05, or 0.0002 with LoRA)" in capsys.readouterr().out


def test_a_small_context_gets_a_limit_that_is_stored_and_resumes(tmp_path):
    path = tiny.save_text_model(tmp_path / "model", max_position_embeddings=80)
    config = {"model": {"path": path}, "run": {"output_dir": tmp_path / "run"}}
    for steps in (1, 2):
        lightrft_like.train(load_config(config, {"run.max_steps": steps}), [low_ids], ROWS)
    assert stored_config(tmp_path / "run")["rollout"]["max_new_tokens"] == 40
    assert max(len(line["completion_ids"]) for line in trajectories(tmp_path / "run")) == 40
    with pytest.raises(UserError, match=r"lower rollout\.max_new_tokens"):
        lightrft_like.train(config | {"run": {"output_dir": tmp_path / "long"}}, [low_ids], [{"prompt": "x" * 30}])


@pytest.mark.parametrize("preset", sorted(CLIPPING_PRESETS))
def test_a_preset_at_its_default_updates_clips(llama, tmp_path, preset):
    """The rate is large, so that a single update moves ratios past the widest clip."""
    options = {"algorithm": preset, "run__max_steps": 1, "optim__learning_rate": 0.1, "rollout__group_size": 16}
    (record,) = lightrft_like.train(settings_for(llama, tmp_path, **options), [low_ids], ROWS).metrics
    assert record["clip_fraction"] > 0


def varies_on_even_rows(completion_ids, number):
    return [value if own % 2 == 0 else 0.0 for value, own in zip(low_ids(completion_ids), number, strict=True)]


NUMBERED = [{"prompt": f"Row {number}", "number": number} for number in range(13)]
ONE_PASS = {"algorithm__name": "dapo", "algorithm__overlong_buffer": 0, "run__max_steps": None, "data__shuffle": False}


@pytest.mark.parametrize(("rows", "sync_every"), [(13, 1), (8, 1), (13, 2)])
def test_dapo_without_max_steps_samples_each_row_once_and_is_then_finished(llama, tmp_path, rows, sync_every):
    seen = []

    def reward(completion_ids, number):
        seen.extend(number[::4])
        return varies_on_even_rows(completion_ids, number)

    settings = settings_for(llama, tmp_path, rollout__sync_every=sync_every, **ONE_PASS)
    for _ in range(2):
        lightrft_like.train(settings, [reward], NUMBERED[:rows])
        assert seen == list(range(rows))


def test_a_single_pass_of_dapo_resumes_exactly_and_evaluates_at_its_end(llama, tmp_path, monkeypatch):
    def run(folder):
        settings = settings_for(llama, tmp_path / folder, optim__schedule="linear", **ONE_PASS)
        metrics = lightrft_like.train(settings, [varies_on_even_rows], NUMBERED, NUMBERED[:2]).metrics
        return [{key: value for key, value in line.items() if "second" not in key} for line in metrics]

    def interrupt_step_2(self, actor, groups, step, *rest):
        if step == 2:
            raise Interrupted("stopped")
        update(self, actor, groups, step, *rest)

    whole, update = run("whole"), Updater.update_actor
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Updater, "update_actor", interrupt_step_2)
        run("resumed")
    assert run("resumed") == whole
    assert "eval/reward" in whole[-1]


def first_sample_only(completion_ids):
    return [float(index == 0) for index in range(len(completion_ids))]


def constant(completion_ids):
    return [1.0] * len(completion_ids)


@pytest.mark.parametrize(
    ("reward", "options"),
    [
        (first_sample_only, {"algorithm__kl_coef": 0}),
        (constant, {"algorithm__kl_coef": 0}),
        (first_sample_only, {"algorithm": "gspo"}),
        (first_sample_only, {"algorithm": "rejection_sampling"}),
    ],
)
def test_entropy_describes_the_samples_that_the_update_skips_too(llama, tmp_path, reward, options):
    (record,) = lightrft_like.train(settings_for(llama, tmp_path, run__max_steps=1, **options), [reward], ROWS).metrics
    model, lines = stock_model(llama), trajectories(tmp_path)
    logprobs = torch.cat([stock_distribution(model, line["prompt_ids"], line["completion_ids"]) for line in lines])
    assert record["entropy"] == pytest.approx(-(logprobs.exp() * logprobs).sum(1).mean().item(), abs=1e-4)


def test_kl_describes_the_samples_that_the_update_skips_too(llama, tmp_path):
    options = {"algorithm__name": "rejection_sampling", "algorithm__kl_coef": 0.1, "algorithm__kl_estimator": "k2"}
    result = lightrft_like.train(settings_for(llama, tmp_path, optim__learning_rate=0.01, **options), [low_ids], ROWS)
    model, squares = stock_model(llama), []
    for line in trajectories(tmp_path)[8:]:
        ids = line["completion_ids"]
        reference = stock_distribution(model, line["prompt_ids"], ids)[range(len(ids)), ids]
        squares.append((torch.tensor(line["logprobs"]) - reference).square() / 2)
    assert result.metrics[1]["kl"] == pytest.approx(torch.cat(squares).mean().item(), rel=1e-2)


def test_skipping_samples_leaves_the_gradient_as_it_is(llama, tmp_path, gradients, monkeypatch):
    options = {"algorithm__kl_coef": 0, "run__max_steps": 1}
    lightrft_like.train(settings_for(llama, tmp_path / "skipping", **options), [first_sample_only], ROWS)
    monkeypatch.setattr(Updater, "with_gradient", lambda self, groups, kl_coef: groups)
    lightrft_like.train(settings_for(llama, tmp_path / "all", **options), [first_sample_only], ROWS)
    assert relative_error(*(flat(update.values()) for update in gradients)) < 1e-5


@pytest.mark.parametrize(
    ("command", "settings"),
    [
        ("sft", {"run__eval_every": 5}),
        ("dpo", {"run__eval_every": 20}),
        ("train", {"run__keep_best": True}),
        ("ilql", {"rollout__top_k": 5, "rewards": ["math"], "data__eval": "rows.json"}),
    ],
)
def test_a_setting_that_no_evaluation_would_use_is_refused_unless_a_run_began_with_it(command, settings):
    config, key = for_command(config_of(**settings), command), next(iter(settings)).replace("__", ".")
    with pytest.raises(UserError, match=f"{key} has no effect"):
        config.check()
    config.check(resuming=True)


@pytest.mark.parametrize("settings", [{"engine": "vllm"}, {"group_size": 2}, {"temperature": 0.5}, {"sync_every": 2}])
def test_ilql_refuses_the_rollout_settings_that_it_would_ignore(settings):
    with pytest.raises(UserError, match=f"rollout.{next(iter(settings))} has no effect in `ilql`"):
        for_command(config_of(rollout=settings, rewards=["math"]), "ilql").check(eval_given=True)


def test_asking_for_no_evaluations_needs_no_held_out_data():
    for_command(config_of(run__eval_every=0, run__keep_best=False), "sft").check()
    with pytest.raises(UserError, match=r"run\.eval_every"):
        for_command(config_of(run__eval_every=1, run__keep_best=False), "sft").check()


def test_a_configuration_with_every_key_spelled_out_passes_without_held_out_data():
    for command in ("train", "sft", "dpo", "reward", "ilql"):
        stored = with_defaults(config_of(), command, context=512).model_dump(mode="json")
        config = with_defaults(load_config(stored), command)
        config.check()
        assert config.model_dump(mode="json") == stored
