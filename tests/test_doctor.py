"""`doctor`."""

import json
from importlib import metadata
from pathlib import Path

import pytest
from helpers import ROWS, stock_model
from launch import PAIRS, SCORED

from lightrft_like.cli import main

REWARDS = """
def varied(completion_ids): return [(len(ids) == 4) * ids[0] for ids in completion_ids]
def same(completions): return [0.0] * len(completions)
def polite(completions): return [float('damn' not in text) for text in completions]
def brief(completion_ids): return [-len(ids) - ids[0] / 1000 for ids in completion_ids]
def fragile(completions): return [-ord(text[0]) for text in completions]
"""


@pytest.fixture
def doctor(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(REWARDS)

    def run(flags, rows=ROWS, model=llama, status=0):
        Path("train.jsonl").write_text("\n".join(map(json.dumps, rows)))
        assert main(["doctor", "--model.path", model, "--data.train", "train.jsonl", *flags.split()]) == status
        assert not Path("out").exists()
        out, err = capsys.readouterr()
        return " ".join((err if status else out).split())

    return run


def test_without_a_configuration_it_describes_the_machine(capsys):
    assert main(["doctor"]) == 0
    out = " ".join(capsys.readouterr().out.split())
    assert f"torch {metadata.version('torch')}" in out and "gloo" in out and "Checking" not in out


def test_a_sound_job(doctor, llama):
    rows = [{"prompt": "\x1b" + "x" * n} for n in range(101)]
    out = doctor("--rewards mine.py:varied --rollout.max_new_tokens 4 --data.system_prompt Hi --ranks 4", rows)
    assert "| <s><|turn|>system | Hi<|end|> | <|turn|>user | \\x1b<|end|> | <|turn|>assistant" in out
    least = 1 + len("_system\nHi_\n_user\n?_\n_assistant\n")  # a token a byte, and _ for a special one
    assert f"least {least}, median {least + 50}, 90% {least + 90}, 99% {least + 99}, most {least + 100}" in out
    assert "attention shared" in out and "engine native" in out and "4 of 4 have rewards that differ" in out
    assert f"{stock_model(llama).num_parameters() / 1e6:.1f}M trained" in out and "each of 4 rank(s)" in out
    assert "1 warning(s)" in out and out.endswith("% of the samples were cut off; see rollout.max_new_tokens.")


def test_rewards_that_teach_nothing_or_the_wrong_thing(doctor):
    out = doctor("--rewards [mine.py:same,mine.py:polite,mine.py:brief] --rollout.max_new_tokens 4")
    assert "'same' is constant" in out and "'brief' is constant" not in out
    assert "An empty answer already earns 1 of 'polite'" in out and "of 'same'" not in out
    assert "above the samples'" in out
    out = doctor("--rewards mine.py:fragile --prompts 0")
    assert "raises IndexError on an empty answer" in out and "attention not probed" in out


def test_a_job_for_other_hardware_is_still_checked(doctor, text_model):
    flags = "--rewards math --rollout.max_new_tokens 2 --rollout.memory_fraction 0.5 --strategy.sequence_parallel 2"
    out = doctor(flags, model=text_model("lfm2-hybrid"))
    assert "would stop: rollout.memory_fraction" in out and "2 does not divide 1 rank(s)" in out
    assert "attention plain" in out


@pytest.mark.parametrize(
    ("flags", "rows", "expected"),
    [
        (
            "",
            [{"prompt": "q", "completion": "yes"}],
            ["as `sft`", "trained on: | yes<|end|>", "trained tokens least 4"],
        ),
        ("", PAIRS, ["as `reward`", "| yes<|end|>", "| no<|end|>", "{'preference': 1.0}"]),
        ("--data.judge true", PAIRS, ["as `sft`", "10 rows", "trained on: | <answer>Response 1 is better"]),
        ("--command dpo", PAIRS, ["trained on: | no<|end|>", "reference a second model"]),
        ("--ilql.gamma 0.9", SCORED, ["as `ilql`", "data.train: 4 rows"]),
    ],
)
def test_offline_jobs(doctor, flags, rows, expected):
    out = doctor(flags, rows)
    assert all(words in out for words in [*expected, "No problem was found."]), out


def test_what_would_stop_the_job_stops_the_doctor(doctor):
    assert "row 2 (line 2): the reward 'math' needs" in doctor("--rewards math", [ROWS[0], {"prompt": "a"}], status=2)
