"""A run that release 0.1.0 began goes on with the rows that it had, although new runs choose them otherwise."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import dataset_of, validated

from lightrft_like.cli import main
from lightrft_like.data.fingerprints import data_fingerprint
from lightrft_like.data.format_1 import matches_format_1
from lightrft_like.distributed import World
from lightrft_like.errors import UserError


def write(path, *prompts, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"prompt": prompt, **columns}) + "\n" for prompt in prompts))
    return path


def prompts_of(dataset):
    return [dataset.example(row).prompt for row in validated(dataset).eval_rows(None)]


def test_a_folder_gives_the_files_that_it_gave_then(llama, tmp_path):
    write(tmp_path / "data.jsonl", "a")
    write(tmp_path / "raw/unfiltered.jsonl", "b")
    assert prompts_of(dataset_of(llama, tmp_path)) == ["a", "b"]
    assert prompts_of(dataset_of(llama, tmp_path, reading_rules=1)) == ["a"]


@pytest.mark.parametrize("columns", [{"split": "test"}, {"messages": [{"role": "user", "content": "other"}]}])
def test_rows_that_are_now_refused_are_read_as_then(llama, tmp_path, columns):
    file = write(tmp_path / "rows.jsonl", "a", **columns)
    with pytest.raises(UserError):
        validated(dataset_of(llama, file))
    assert prompts_of(dataset_of(llama, file, reading_rules=1)) == ["a"]


def test_the_limit_on_evaluated_rows_counts_over_all_sources(llama, tmp_path):
    files = [str(write(tmp_path / f"{name}.jsonl", "a", "b")) for name in "xy"]
    assert validated(dataset_of(llama, None, role="eval", eval=files, reading_rules=1)).eval_rows(1) == [0]


def test_one_bad_row_does_not_hide_that_the_others_changed(llama):
    assert matches_format_1(dataset_of(llama, [{"prompt": "a"}, {"other": 1}], reading_rules=1), World(), 1) is False


def test_a_released_run_takes_these_rules_by_itself_and_keeps_them(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("released"), tmp_path / "copy")
    monkeypatch.chdir(tmp_path / "copy")
    for steps in ("3", "4"):
        assert main(["reward", "--config", "reward.yaml", "--run.max_steps", steps]) == 0
        assert "reading_rules: 1" in Path("runs/reward/config.yaml").read_text()


def test_a_run_and_an_export_inside_the_data_folder_are_not_data(llama, tmp_path):
    write(tmp_path / "train.jsonl", "a")
    for name in ("metrics.jsonl", "trajectories/step-000001.jsonl", "config.yaml"):
        write(tmp_path / name, "no data")
    shutil.copytree(llama, tmp_path / "exported")
    assert prompts_of(dataset_of(llama, tmp_path)) == ["a"]


def test_a_list_of_pictures_may_move_with_its_project(llama):
    def fingerprint(folder):
        rows = [{"prompt": "a", "images": [{"bytes": None, "path": f"/{folder}/x.png"}]}]
        return data_fingerprint(dataset_of(llama, rows), World())

    assert fingerprint("here") == fingerprint("there")
