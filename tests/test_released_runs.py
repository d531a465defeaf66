"""Run folders that release 4aa4177 wrote (see released/write.py) resume, export and report."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from helpers import dataset_of, flat, read_lines, relative_error, untimed, weights
from safetensors.torch import load_file

from lightrft_like.cli import main
from lightrft_like.data.format_1 import matches_format_1
from lightrft_like.distributed import World

COMMANDS = {"ppo_lora": "train", "replay": "train", "reward": "reward"}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("released"), tmp_path / "copy")
    monkeypatch.chdir(tmp_path / "copy")


def rerun(name, *flags):
    return main([COMMANDS[name], "--config", f"{name}.yaml", *flags])


def change_from_base(file):
    base, trained = load_file("base/model.safetensors"), load_file(file)
    return flat(trained[name] - base[name] for name in sorted(base))


@pytest.mark.parametrize("name", COMMANDS)
def test_it_resumes_to_the_weights_of_an_unbroken_run_of_that_release(name):
    folder = Path("runs", name)
    assert main(["export", str(folder), "halfway"]) == 0
    assert main(["report", str(folder)]) == 0
    assert (folder / "report.html").stat().st_size > 0
    before = read_lines(folder / "metrics.jsonl")

    assert rerun(name, "--run.max_steps", "3") == 0  # the defaults must also outlast a checkpoint of the new format
    assert rerun(name) == 0
    lines = read_lines(folder / "metrics.jsonl")
    assert lines[: len(before)] == before
    assert [line["step"] for line in lines[len(before) :]] == [3, 4]
    assert not any("changed" in line for line in lines)
    # A step at 1e-6 is only about 50 roundings of a weight in fp32, and other CPUs round otherwise.
    expected = change_from_base(f"expected/{name}.safetensors")
    assert relative_error(change_from_base(folder / "model/model.safetensors"), expected) < 0.05
    assert relative_error(change_from_base("halfway/model.safetensors"), expected) > 0.2
    settings = yaml.safe_load((folder / "config.yaml").read_text())
    assert (settings["optim"]["learning_rate"], settings["optim"]["updates_per_step"]) == (1e-6, 1)
    assert settings["rollout"]["max_new_tokens"] == 128


@pytest.mark.parametrize("name", ["ppo_lora", "replay"])
def test_a_branch_of_it_equals_its_resumed_run(name):
    assert rerun(name, "--run.init_from", f"runs/{name}", "--run.output_dir", "branch") == 0
    assert rerun(name) == 0
    assert torch.equal(weights("branch"), weights(f"runs/{name}"))
    assert untimed("branch")[-2:] == untimed(f"runs/{name}")[-2:]


def test_a_setting_that_is_changed_or_removed_is_refused(capsys):
    assert rerun("reward", "--optim.learning_rate", "2e-5") == 2
    assert "optim.learning_rate: was 1e-06, is now 2e-05" in capsys.readouterr().err
    Path("reward.yaml").write_text(Path("reward.yaml").read_text().replace(", rows_per_step: 2", ""))
    assert rerun("reward") == 2
    assert "data.rows_per_step: was 2, is now 16" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "file"), [("replay", "prompts.jsonl"), ("reward", "pairs.jsonl")])
def test_changed_rows_are_refused(name, file, capsys):
    Path(file).write_text(Path(file).read_text().replace("?", "!", 1))
    assert rerun(name) == 2
    assert "data.train: its rows have changed" in capsys.readouterr().err


def test_a_model_without_fingerprints_may_not_move(capsys):
    shutil.copytree("base", "elsewhere")
    assert rerun("reward", "--model.path", "elsewhere") == 2
    assert "model.path: was 'base'" in capsys.readouterr().err


@pytest.mark.parametrize("file", ["__0_0.distcp", ".metadata", "experience.json"])
def test_damage_is_found_without_checksums_of_ours(file, capsys):
    with Path("runs/replay/checkpoints/step-000002", file).open("r+b") as stored:
        stored.seek(4096)
        stored.write(bytes(4096))
    assert main(["export", "runs/replay", "exported"]) == 2
    assert f"step-000002 is damaged: {file}" in capsys.readouterr().err


def test_a_finished_run_keeps_its_model_and_its_format():
    result = Path("runs/reward/model")
    result.mkdir()
    shutil.copy("expected/reward.safetensors", result / "model.safetensors")
    assert rerun("reward", "--run.max_steps", "2") == 0
    assert (result / "model.safetensors").read_bytes() == Path("expected/reward.safetensors").read_bytes()
    assert json.loads(Path("runs/reward/checkpoints/step-000002/state.json").read_text())["format_version"] == 1

    for name in ("notes.txt", "README.md", "generation_config.json"):
        (result / name).write_text("mine")
    assert rerun("reward") == 0
    assert (result / "README.md").read_text() == (result / "kept-generation_config.json").read_text() == "mine"
    assert {"notes.txt", "config.json", "model.safetensors"} <= {path.name for path in result.iterdir()}


USER, REPLY = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
SHAREGPT = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]
SIDES = {"chosen": [USER, REPLY], "rejected": [USER, REPLY | {"content": "b"}]}


@pytest.mark.parametrize(
    ("row", "task", "checksum", "is_read_alike"),  # the checksums are those that 4aa4177 computed
    [
        ({"instruction": "i", "input": "x", "output": "o"}, "supervised", 1785213826, True),
        ({"conversations": SHAREGPT, "system": "s"}, "supervised", 2517416050, True),
        ({"prompt": [USER], "reward_model": {"ground_truth": "3"}, "data_source": "x"}, "prompts", 3768869801, True),
        ({"prompt": "q", **SIDES, "messages": [USER, REPLY]}, "replies", 1848330491, True),
        ({"messages": [USER, REPLY | {"thinking": "t"}]}, "supervised", 3986276003, False),
        ({"messages": [USER, REPLY | {"tool_calls": []}]}, "supervised", 2897477095, False),
        ({"prompt": "\n\nHuman: q\n\nAssistant:", "completion": " a"}, "supervised", 2997448163, False),
        ({"question": "q", "response": "a", "reasoning": "t"}, "supervised", 2712867662, True),
        ({"prompt": "q", "Final Answer": "a", "completion": "c"}, "prompts", 1252313659, False),
    ],
)
def test_unchanged_rows_are_never_taken_for_changed_ones(row, task, checksum, is_read_alike):
    dataset = dataset_of("base", [row], task=task, reading_rules=1)
    assert matches_format_1(dataset, World(), checksum) is (True if is_read_alike else None)
    assert matches_format_1(dataset, World(), checksum + 1) is (False if is_read_alike else None)
