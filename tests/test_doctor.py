"""`doctor`."""

import json
from importlib import metadata
from pathlib import Path

import chat_families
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


def test_keys_that_fail_against_themselves_and_prompts_that_are_all_alike(doctor):
    rows = [
        {"prompt": "Answer this.", "task": f"{n}?", "answer": key} for n, key in enumerate(["1", "2", "4 or 5", "7"])
    ]
    out = doctor("--rewards verdict --prompts 0", rows)
    assert "2 of 4 answers earn nothing from 'verdict' even when given as they stand, such as '4 or 5' in" in out
    assert "4 of 4 rows have the very same prompt" in out
    out = doctor("--rewards math --prompts 0 --data.columns.prompt task", rows[:2])
    assert "same prompt" not in out and "earn nothing" not in out


def test_reasoning_that_is_not_trained(doctor, tmp_path):
    thought = {"role": "assistant", "content": "a", "reasoning_content": "Let me see."}
    question = {"role": "user", "content": "?"}
    rows = [
        {"messages": [question, thought | {"weight": 0}, question, thought | {"reasoning_content": "So."}]},
        {"question": "?", "response": "a", "Complex_CoT": "A long chain of thought, step by step."},
    ]
    out = doctor("--prompts 0", rows, chat_families.save("qwen3", tmp_path))
    assert "1 of 2 rows have reasoning that is not trained" in out and "'complex_cot' that looks like reasoning" in out
    assert "teaches the model to skip it; see data.chat_template_kwargs. The first is train.jsonl, row 2" in out
    model, rows = chat_families.save("gemma4_v9", tmp_path), [{"messages": [question, thought]}]
    assert "set data.chat_template_kwargs to {enable_thinking: true}" in doctor("--prompts 0", rows, model)
    assert "No problem" in doctor("--prompts 0 --data.chat_template_kwargs.enable_thinking true", rows, model)


def test_it_says_how_much_disk_the_job_takes(doctor):
    flags = "--rewards mine.py:varied --prompts 0 --rollout.group_size 4096 --run.max_steps"
    assert "Disk, for 2 step(s)" in (out := doctor(f"{flags} 2")) and "fill the disk" not in out
    assert "The run may fill the disk" in doctor(f"{flags} 1000000")


def test_it_says_what_a_template_that_rewrites_earlier_turns_costs(doctor, tmp_path):
    def dialogue(exchanges):
        reply = {"role": "assistant", "content": "a", "reasoning_content": "r"}
        return [{"messages": [{"role": "user", "content": "q" * 100}, reply] * exchanges}]

    model = chat_families.save("qwen3", tmp_path)
    # A token a byte, and _ for a special one. The first prompt is computed once, and all later ones anew.
    prompt = 100 + len("_user\n_\n_assistant\n")
    trained, in_history = len("_\nr\n_\n\na_"), len("a_\n")
    computed = prompt + sum(earlier * (in_history + prompt) + trained for earlier in range(10))
    ratio = f"{computed / (10 * (prompt + trained + 1) - 1):.1f}"
    out = doctor("--prompts 0", dialogue(10), model)
    assert f"tokens computed {ratio} times" in out and f"cost {ratio} times" in out and "docs/chat-formats.md" in out
    out = doctor("--prompts 0", dialogue(3), model)
    assert "tokens computed 1.3 times" in out and "No problem" in out
    assert "tokens computed" not in doctor("--prompts 0", dialogue(1), model)
