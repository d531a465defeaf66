"""`lightrft-like sweep`, with real trials."""

import csv
import json
import subprocess
import sys

import launch
import pytest
import yaml
from helpers import ROWS, read_lines

from lightrft_like.cli import main
from lightrft_like.config.loading import load, load_config
from lightrft_like.config.sweep import SweepConfig


def sweep_file(folder, model, steps=2, **sweep):
    (folder / "rows.json").write_text(json.dumps(ROWS))
    tree = {"model": {"path": model}, "data": {"train": str(folder / "rows.json")}}
    tree["run"] = {"output_dir": str(folder / "out"), "max_steps": steps, "save_every": 0}
    (folder / "sweep.yaml").write_text(
        yaml.safe_dump(tree | {"sweep": {"command": "sft", "metric": "loss", "goal": "min"} | sweep})
    )
    return ["sweep", "--config", str(folder / "sweep.yaml")]


def table(folder):
    with (folder / "out" / "trials.csv").open() as file:
        return list(csv.DictReader(file))


def test_a_grid_that_is_killed_halfway_finishes_and_goes_past_a_failed_trial(llama, tmp_path):
    command = sweep_file(
        tmp_path,
        llama,
        60,
        search="grid",
        space={"optim.learning_rate": [-1, 1e-2, 1e-5], "data.system_prompt": ["=1+1"]},
    )
    process = subprocess.Popen([sys.executable, "-m", "lightrft_like", *command], stderr=subprocess.PIPE)
    metrics = tmp_path / "out/trial-001/metrics.jsonl"
    launch.wait_for(lambda: metrics.exists() and metrics.stat().st_size, process)
    process.kill()
    process.communicate()
    assert main(command) == 0
    rows = table(tmp_path)
    assert [row["state"] for row in rows] == ["fail", "complete", "complete"] and "optim.learning_rate" in rows[0][
        "error"
    ]
    assert [line["step"] for line in read_lines(metrics)] == list(range(1, 61))
    assert float(rows[1]["loss"]) == read_lines(metrics)[-1]["loss"] and rows[1]["data.system_prompt"] == "'=1+1"
    assert yaml.safe_load((tmp_path / "out/best.yaml").read_text())["optim"]["learning_rate"] == 1e-2
    assert main([*command, "--run.seed", "1"]) == 2


@pytest.mark.full
@pytest.mark.parametrize(("search", "ranks"), [("random", 2), ("bayes", 1)])
def test_ranges_are_searched(llama, tmp_path, search, ranks):
    space = {
        "optim.learning_rate": {"low": 1e-5, "high": 1e-2, "log": True},
        "data.rows_per_step": {"low": 2, "high": 5},
    }
    assert main(sweep_file(tmp_path, llama, search=search, trials=2, ranks=ranks, space=space)) == 0
    rows = table(tmp_path)
    assert [row["state"] for row in rows] == ["complete"] * 2 and len({row["optim.learning_rate"] for row in rows}) == 2
    assert all(row["data.rows_per_step"] in "2345" for row in rows)


@pytest.mark.full
def test_a_trial_that_falls_behind_is_pruned(llama, tmp_path):
    assert (
        main(
            sweep_file(
                tmp_path, llama, 300, search="grid", prune=True, space={"optim.learning_rate": [1e-2, 2e-2, 1e-7]}
            )
        )
        == 0
    )
    assert [row["state"] for row in table(tmp_path)] == ["complete", "complete", "pruned"]
    assert len(read_lines(tmp_path / "out/trial-002/metrics.jsonl")) < 300


def test_a_trials_preset_keeps_what_was_given_and_a_rewards_weight_can_be_searched():
    tree = {
        "model": {"path": "m"},
        "rewards": ["math"],
        "algorithm": {"kl_coef": 0.04},
        "sweep": {"space": {"run.seed": [1]}},
    }
    config = load_config(load(SweepConfig, tree).run_tree(), {"algorithm.name": "dapo", "rewards.0.weight": 3})
    assert (config.algorithm.kl_coef, config.algorithm.clip_high, config.rewards[0].weight) == (0.04, 0.28, 3)


def test_a_key_that_does_not_exist_is_refused_before_any_trial(llama, tmp_path, capsys):
    assert main(sweep_file(tmp_path, llama, space={"optim.learnin_rate": [1]})) == 2
    assert "Did you mean 'optim.learning_rate'" in capsys.readouterr().err


def test_choices_that_differ_only_in_a_secret_are_refused(llama, tmp_path, capsys):
    space = {"rewards.0.url": ["http://me:first@127.0.0.1/", "http://me:second@127.0.0.1/"]}
    assert main(sweep_file(tmp_path, llama, space=space)) == 2
    error = capsys.readouterr().err
    assert "differ only in a secret" in error and "first" not in error
