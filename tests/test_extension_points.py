"""A model in memory, a run's folder as a model, each command's own settings, and the generated references."""

import copy
import logging
import runpy
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers
import yaml
from helpers import ROWS, low_ids, settings_for, stock_model, untimed, weights

import lightrft_like
from lightrft_like import UserError, load_config
from lightrft_like.cli import main
from lightrft_like.config import Config, dotted_fields
from lightrft_like.config.commands import TRAINER_CONFIGS, for_command
from lightrft_like.config.defaults import with_defaults
from lightrft_like.config.inference import INFERENCE_CONFIGS, EvalConfig
from lightrft_like.config.resuming import given_keys
from lightrft_like.config.rewards import JudgeConfig, ModelRewardConfig, RemoteRewardConfig, RewardConfig
from lightrft_like.runs.state import write_config
from lightrft_like.trainers.plans import make_plan

DOCS = Path(__file__).parent.parent / "docs"


def test_a_model_in_memory_trains_resumes_and_exports_as_its_folder_would(llama, tmp_path):
    model = tiny.randomise(stock_model(llama), seed=5)
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "saved")
    model.config.architectures = None  # saving would write this
    weights_before = copy.deepcopy(model.state_dict())
    config_before = model.config.to_dict()
    lightrft_like.train(settings_for(str(tmp_path / "saved"), tmp_path / "folder"), [low_ids], ROWS)

    run = tmp_path / "memory"
    lightrft_like.train(
        settings_for("replaced", run, run__max_steps=1), [low_ids], ROWS, model=model, processing_class=tokenizer
    )
    with pytest.raises(UserError, match="the weights are not what"):
        lightrft_like.train(settings_for("replaced", run), [low_ids], ROWS, model=stock_model(llama))
    lightrft_like.train(settings_for("replaced", run), [low_ids], ROWS, model=model)
    assert untimed(run) == untimed(tmp_path / "folder")
    assert torch.equal(weights(run), weights(tmp_path / "folder"))
    assert main(["export", str(run), str(tmp_path / "export" / "model")]) == 0
    assert torch.equal(weights(tmp_path / "export"), weights(run))

    from_folder = lightrft_like.generate(tmp_path / "saved", ["1 and x?"], max_new_tokens=4)
    assert lightrft_like.generate(model, ["1 and x?"], max_new_tokens=4) == from_folder
    assert model.config.to_dict() == config_before
    assert all(torch.equal(value, weights_before[name]) for name, value in model.state_dict().items())


def test_a_model_that_saving_would_change_is_refused(llama, tmp_path):
    class Mine(transformers.LlamaForCausalLM):
        pass

    config = transformers.AutoConfig.from_pretrained(llama)
    adapted = peft.get_peft_model(stock_model(llama), peft.LoraConfig())
    unnamed = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config.to_dict() | {"_name_or_path": ""}))
    for arguments, message in [
        ({"model": adapted}, "PEFT adapter"),
        ({"model": adapted.get_base_model()}, "PEFT adapter"),
        ({"model": Mine(config)}, "your class Mine"),
        ({"model": torch.nn.Linear(1, 1)}, "expected a transformers model"),
        ({"model": unnamed}, "processing_class is required"),
        ({"model": unnamed, "processing_class": "name"}, "expected a tokenizer"),
        ({"model": llama, "processing_class": tiny.make_tokenizer()}, "processing_class has no effect"),
    ]:
        with pytest.raises(UserError, match=message):
            lightrft_like.sft({"run": {"output_dir": tmp_path}}, ROWS, **arguments)
    assert lightrft_like.generate(adapted.merge_and_unload(), ["1"], max_new_tokens=1)  # as the message advises


def test_a_runs_folder_stands_for_its_result_but_not_in_that_run(llama, tmp_path):
    run = tmp_path / "first"
    result = lightrft_like.sft(settings_for(llama, run, True, run__max_steps=1), ROWS)
    judge = {"name": "judge", "path": str(run)}
    settings = settings_for(str(run), tmp_path / "next", algorithm="ppo", model__critic_path=str(run), rewards=judge)
    config = make_plan("train", settings, ["train"]).config
    assert config.model.path == config.model.critic_path == config.rewards[0].path == str(result.model_dir)
    from_result = lightrft_like.generate(result.model_dir, ["1 and x?"], max_new_tokens=4)
    assert lightrft_like.generate(run, ["1 and x?"], max_new_tokens=4) == from_result

    for path in (run, result.model_dir):
        with pytest.raises(UserError, match=r"model\.path: .* is this run's own result"):
            lightrft_like.sft(settings_for(str(path), run, True), ROWS)
    result.model_dir.rename(tmp_path / "moved")
    with pytest.raises(UserError, match=r"model\.path: .* has no result yet"):
        lightrft_like.sft(settings_for(str(run), tmp_path / "next", True), ROWS)


@pytest.mark.parametrize(
    ("first", "flags", "expected"),
    [
        ({}, {"algorithm.name": "dapo"}, (1e-6, 4)),
        ({}, {"algorithm.loss": "gspo"}, (1e-6, 4)),
        ({}, {"model.lora_rank": 8}, (1e-5, 1)),
        ({}, {"algorithm.name": "dapo", "optim.updates_per_step": 1}, (1e-6, 1)),
        ({"algorithm": "dapo"}, {"algorithm.name": "grpo"}, (1e-6, 1)),
        ({"algorithm": "ppo", "model.lora_rank": 8}, {"algorithm.name": "grpo"}, (1e-5, 1)),
        ({"optim.updates_per_step": 1}, {"algorithm.name": "dapo"}, (1e-6, 1)),
        ({"optim.learning_rate": 1e-6}, {"model.lora_rank": 8}, (1e-6, 1)),
    ],
)
def test_defaults_in_a_stored_configuration_follow_the_flags(tmp_path, first, flags, expected):
    given = load_config({"model": {"path": "m"}}, first)
    write_config(tmp_path, with_defaults(given, "train"), given_keys(given))
    config = with_defaults(load_config(tmp_path / "config.yaml", flags), "train")
    config.check()
    assert (config.optim.learning_rate, config.optim.updates_per_step) == expected


def test_a_run_that_began_with_a_lost_backslash_goes_on(tmp_path, caplog):
    stored = load_config({"model": {"path": "m"}, "run": {"output_dir": tmp_path}}).model_dump(mode="json")
    stored["data"]["system_prompt"] = "\boxed"
    assert load_config(load_config(stored), {"model.path": "moved"}).data.system_prompt == "\boxed"

    users = {"model": {"path": "m"}, "run": {"output_dir": tmp_path}, "data": {"system_prompt": "\boxed"}}
    with pytest.raises(UserError, match="backspace"):
        load_config(users)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored))
    (tmp_path / "metrics.jsonl").touch()
    with caplog.at_level(logging.WARNING):
        assert load_config(users).data.system_prompt == "\boxed"
    assert "the run began with it" in caplog.text
    with pytest.raises(UserError, match="backspace"):
        load_config(users, {"data.system_prompt": "another \boxed"})


def test_each_kind_of_reward_has_its_own_settings_and_is_stored_with_all():
    entries = ["math", {"name": "model", "path": "m"}, {"name": "judge", "path": "m"}]
    config = load_config({"model": {"path": "m"}, "rewards": [*entries, {"name": "remote", "url": "http://a"}]})
    assert list(map(type, config.rewards)) == [RewardConfig, ModelRewardConfig, JudgeConfig, RemoteRewardConfig]
    stored = config.model_dump(mode="json")
    assert len({tuple(entry) for entry in stored["rewards"]}) == 1
    assert load_config(stored).rewards == config.rewards
    with pytest.raises(UserError, match=r"rewards\.1\.retries has no effect on the reward 'model'"):
        load_config(stored, {"rewards.1.retries": 1})


@pytest.mark.parametrize("root", [*TRAINER_CONFIGS.values(), *INFERENCE_CONFIGS.values()])
def test_help_lists_by_section_exactly_the_settings_that_a_command_declares(root, capsys):
    known = [key for key, _ in dotted_fields(EvalConfig)]
    assert all(any(key.startswith(declared) for key in known) for declared in root.settings)
    with pytest.raises(SystemExit):
        main([root.command, "--help"])
    text = capsys.readouterr().out
    assert [key for key in known if f"  --{key} <" in text] == [key for key, _ in dotted_fields(root) if root.uses(key)]
    assert "\nmodel: The model" in text
    assert "--model.precision <auto | fp32 | bf16>  (default: auto)" in text
    assert ("\ndpo: " in text) == (root.command == "dpo")


def test_a_command_reads_a_configuration_without_changing_it():
    config = load_config({"model": {"path": "m"}, "dpo": {"beta": 0.5}})
    as_sft = for_command(config, "sft")
    assert isinstance(as_sft, Config)
    assert as_sft.model_dump(exclude_unset=True) == config.model_dump(exclude_unset=True)
    with pytest.raises(UserError, match=r"dpo\.beta has no effect in `sft`"):
        as_sft.check()


def test_the_api_reference_is_that_of_the_docstrings():
    page = (DOCS / "api.md").read_text()
    assert runpy.run_path(str(DOCS / "conf.py"))["with_api_reference"](page) == page, "run: python docs/conf.py"
    assert all(f"\n## `{name}" in page for name in lightrft_like.__all__)
