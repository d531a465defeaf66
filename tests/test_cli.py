"""The command and its configuration."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from helpers import ROWS, untimed, weights

from lightrft_like import load_config
from lightrft_like.cli import _COMMANDS, main

REWARD_FILE = "def brevity(completions, **_):\n    return [-len(text) for text in completions]\n"


@pytest.fixture
def project(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    Path("mine.py").write_text(REWARD_FILE)
    Path("run.yaml").write_text(
        f"model: {{path: {llama}}}\ndata: {{train: train.jsonl}}\noptim: {{learning_rate: 1e-3}}\n"
        "rewards: [math, {name: 'mine.py:brevity', weight: 0.1}]\nrollout: {max_new_tokens: 4}\n"
    )


def test_the_command_trains_and_its_stored_configuration_repeats_the_run(project):
    flags = ["--rollout.stop", "####", "--data.system_prompt=a: b # c", "--optim.learning_rate", "2e-3"]
    done = subprocess.run(
        [sys.executable, "-m", "lightrft_like", "train", "--config", "run.yaml", *flags], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert all(word in done.stderr for word in ("shared-prompt", "step 2/2", "reward", "tokens/s", "left"))
    stored = yaml.safe_load(Path("out/config.yaml").read_text())
    assert (stored["rollout"]["stop"], stored["data"]["system_prompt"]) == (["####"], "a: b # c")
    assert main(["train", "--config", "out/config.yaml", "--run.output_dir", "again"]) == 0
    assert untimed("again") == untimed("out")
    assert torch.equal(weights("again"), weights("out"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optim.learning_rat 1", "unknown key 'optim.learning_rat'. Did you mean 'optim.learning_rate'?"),
        ("--rollout.temperature 0", "rollout.temperature: Input should be greater than 0"),
        ("--rollout.group_size 1", "at least 2 samples"),
        ("--rollout.max_new_tokens 512", "rollout.max_new_tokens"),
        ("--algorithm.gamma 0.9", "algorithm.gamma has no effect without a critic"),
        ("--algorithm.kl_coef 0 --algorithm.kl_target 1", "kl_target has no effect"),
        ("--optim.critic_learning_rate 1", "no effect without a critic"),
        ("--data.rows_per_step 3", "no effect in `train`"),
        ("--model.freeze_towers true", "no vision or audio tower"),
        ("--model.processor_kwargs.max_pixels 5", "no such setting"),
        ("--model.path ./nowhere", "model.path: cannot load './nowhere'"),
        ("--rewards mine.py:brief", "no function 'brief'"),
        ("--data.train gone.jsonl", "'gone.jsonl' does not exist"),
        ("--data.max_prompt_tokens 27", "train.jsonl, row 2 (line 2): it has 28 tokens"),
        ("--data.columns.system rules", "no column 'rules'"),
        ("--rewards math --rewards choice", "given twice"),
        ("--data.max_eval_rows 3", "no effect without data.eval"),
        ("--run.seed", "needs a value"),
        ("--config gone.yaml", "gone.yaml"),
    ],
)
def test_mistakes_exit_with_status_2_before_any_training(project, capsys, flags, message):
    assert main(["train", "--config", "run.yaml", *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert not Path("out/config.yaml").exists()


def test_editing_the_stored_configuration_is_noticed_and_its_preset_can_be_replaced(project, capsys):
    assert main(["train", "--config", "run.yaml"]) == 0
    assert load_config("out/config.yaml", {"algorithm.name": "ppo"}).algorithm.has_critic
    Path("out/config.yaml").write_text(Path("out/config.yaml").read_text().replace("seed: 0", "seed: 1"))
    assert main(["train", "--config", "out/config.yaml"]) == 2
    assert "run.seed: was 0, is now 1" in capsys.readouterr().err


def test_report_writes_the_page_that_is_asked_for(project, capsys):
    assert main(["train", "--config", "run.yaml"]) == 0
    assert main(["report", "out", "--output", "page.html"]) == 0
    assert capsys.readouterr().out == "page.html\n" and "<html" in Path("page.html").read_text()
    assert main(["report", "out", "gone"]) == 2


def test_a_repeated_key_is_refused(project, capsys):
    Path("run.yaml").write_text(Path("run.yaml").read_text() + "optim: {weight_decay: 0.1}\n")
    assert main(["train", "--config", "run.yaml"]) == 2
    assert "line 6: 'optim' is given twice" in capsys.readouterr().err


def test_a_preset_fills_in_only_what_is_left_open():
    algorithm = load_config({"model": {"path": "x"}, "algorithm": "ppo"}, {"algorithm.kl_estimator": "k2"}).algorithm
    assert (algorithm.advantage, algorithm.kl_in, algorithm.kl_estimator) == ("gae", "reward", "k2")


def test_help_and_mistakes_in_a_configuration_import_nothing_heavy(tmp_path):
    (tmp_path / "a").touch()
    commands = [*_COMMANDS, "report", "export"]
    lines = [[name, "--help"] for name in commands] + [[name, "--model.pth", "x"] for name in commands]
    lines += [
        ["train", "--model.path", "x", "--rewards", "math"],
        ["train", "--model.path", "x", "--data.train", "a", "--rewards", "[{name: model, path: x}, maths]"],
        ["train", "--model.path", "x", "--data.train", "a", "--rewards", "{name: model, path: x}", "--dpo.beta", "1"],
        ["sft", "--model.path", "x", "--data.train", "gone.jsonl"],
        ["doctor", "--model.path", "x", "--data.train", "a", "--rewards", "maths"],
        ["eval", "--model.path", "x"],
        ["chat", "x", "--rollout.top_k", "3"],
        ["sweep", "--model.path", "x", "--sweep.space", "{optim.rate: [1]}"],
        ["serve-reward"],
    ]
    code = f"""
import sys
from lightrft_like.cli import main
for line in {lines}:
    try:
        status = main(line)
    except SystemExit as stop:
        status = stop.code
    assert status == (0 if "--help" in line else 2), line
    assert not {{"torch", "transformers", "datasets", "numpy"}} & sys.modules.keys(), line
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-2000:]
