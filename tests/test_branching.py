"""run.init_from and callbacks. The independent answer is mostly an unbroken run."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROWS, low_ids, settings_for, trajectories, untimed, weights
from launch import finish, start, stored

import lightrft_like
from lightrft_like.cli import main
from lightrft_like.errors import UserError

TEXTS = [{"prompt": row["prompt"], "completion": row["answer"]} for row in ROWS]
# Everything that has state beside the weights.
STATEFUL = {
    "algorithm__name": "ppo",
    "algorithm__kl_target": 0.01,
    "algorithm__reference_refresh_every": 2,
    "algorithm__replay_groups": 1,
    "optim__schedule": "linear",
    "optim__ema_decay": 0.5,
    "run__max_steps": 4,
    "run__save_every": 2,
}


def train(path, folder, rows=ROWS, held_out=None, callbacks=(), **overrides):
    settings = settings_for(path, folder, **overrides)
    return lightrft_like.train(settings, [low_ids], rows, held_out, callbacks=callbacks)


def sft(path, folder, rows=TEXTS, held_out=None, callbacks=(), **overrides):
    settings = settings_for(path, folder, True, **{"data__rows_per_step": 2} | overrides)
    return lightrft_like.sft(settings, rows, held_out, callbacks=callbacks)


def at(run, step):
    return str(run / f"checkpoints/step-{step:06d}")


def state_of(run, step):
    return json.loads(Path(at(run, step), "state.json").read_text())


def content(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys() and actual
    assert all(torch.equal(actual[key], expected[key]) for key in expected)


@pytest.fixture(scope="module")
def source(llama, tmp_path_factory):
    return train(llama, tmp_path_factory.mktemp("source"), **STATEFUL).output_dir


def test_a_branch_that_changes_nothing_equals_the_unbroken_run(llama, source, tmp_path):
    before = content(source)
    train(llama, tmp_path, run__init_from=at(source, 2), **STATEFUL)
    assert untimed(tmp_path) == untimed(source)[2:]
    assert_same_tensors(stored(tmp_path), stored(source))
    assert torch.equal(weights(tmp_path), weights(source))
    assert content(source) == before


def test_a_branch_goes_on_without_its_source_from_its_first_moment(llama, source, tmp_path):
    copy, branch = tmp_path / "copy", tmp_path / "branch"
    shutil.copytree(at(source, 2), copy)
    options = STATEFUL | {"run__init_from": str(copy)}
    with pytest.raises(ZeroDivisionError), pytest.MonkeyPatch.context() as patch:
        patch.setattr("lightrft_like.trainers.loop.Loop._train", lambda _: 1 / 0)
        train(llama, branch, **options)
    shutil.rmtree(copy)
    train(llama, branch, **options)
    assert_same_tensors(stored(branch), stored(source))
    assert main(["export", str(branch), str(tmp_path / "model")]) == main(["report", str(branch)]) == 0
    assert torch.equal(weights(tmp_path), weights(source))
    with pytest.raises(UserError, match=r"run\.init_from: was"):
        train(llama, branch, **options | {"run__init_from": str(source)})


def test_another_algorithm_keeps_the_refreshed_reference_and_takes_the_new_settings(llama, source, tmp_path):
    options = {"run__init_from": str(source), "algorithm__kl_coef": 0.5, "optim__learning_rate": 0.0}
    train(llama, tmp_path, run__max_steps=5, **options)
    lines = train(llama, tmp_path, run__max_steps=6, **options).metrics
    assert [(line["step"], line["kl_coef"], line["learning_rate"]) for line in lines] == [(5, 0.5, 0), (6, 0.5, 0)]
    assert_same_tensors(stored(tmp_path, "reference."), stored(source, "reference."))
    assert_same_tensors(stored(tmp_path, "actor.model."), stored(source, "actor.model."))
    assert stored(tmp_path)["actor.updates"] == 6
    assert not stored(tmp_path, "critic.") and not stored(tmp_path, "ema.")


def test_new_parts_start_fresh_and_new_data_gets_one_whole_pass(llama, tmp_path):
    first, branch = sft(llama, tmp_path / "sft", held_out=TEXTS[:1]).output_dir, tmp_path / "branch"
    options = {"algorithm__name": "ppo", "optim__ema_decay": 0.5, "optim__learning_rate": 0.0, "run__max_steps": None}
    lines = train(llama, branch, ROWS[:5], ROWS[5:], run__init_from=str(first), **options).metrics
    assert [(line["step"], "eval/reward" in line) for line in lines] == [(2, True), (3, False), (4, False), (5, True)]
    assert {line["row"] for line in trajectories(branch)} == set(range(5))
    tensors = stored(branch)
    assert (tensors["actor.updates"], tensors["critic.updates"]) == (5, 3)
    average = {key.replace("ema.", "actor.", 1): value for key, value in stored(branch, "ema.").items()}
    assert_same_tensors(average, stored(first, "actor.model."))
    assert state_of(branch, 5)["best"]["step"] == 5


def test_without_max_steps_a_branch_finishes_the_pass_at_its_own_batch_size(llama, tmp_path):
    first = train(llama, tmp_path / "first", run__max_steps=1).output_dir
    options = {"run__init_from": str(first), "run__max_steps": None, "rollout__prompts_per_step": 1}
    train(llama, tmp_path / "branch", callbacks=[lambda metrics: metrics["step"] == 3], **options)
    branch = train(llama, tmp_path / "branch", **options)
    assert [line["step"] for line in branch.metrics] == [2, 3, 4, 5]
    rows = [line["row"] for run in (first, branch.output_dir) for line in trajectories(run)[::4]]
    assert sorted(rows) == list(range(6))


def test_a_default_follows_the_setting_that_it_depends_on(llama, source, tmp_path):
    options = {"algorithm__name": "gspo", "run__init_from": str(source), "run__max_steps": 5}
    train(llama, tmp_path, **options)
    assert state_of(tmp_path, 5)["config"]["optim"]["updates_per_step"] == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model__lora_rank": 2}, "does not fit this run's actor: it did not train .*lora_A.* model.lora_rank was 0"),
        ({"model__train_layers": 1}, "does not fit this run's actor: it trained .* which this run does not"),
        ({"optim__optimizer": "adamw_8bit"}, "optim.optimizer: .* holds the state of adamw"),
        ({"run__max_steps": 4}, "run.max_steps: .* is already at step 4"),
        ({"run__max_steps": None}, "run.max_steps: .* after a whole pass"),
        ({"run__init_from": "nowhere"}, "run.init_from: 'nowhere' is neither"),
    ],
)
def test_what_cannot_be_taken_over_is_refused(llama, source, tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        train(llama, tmp_path, **{"run__init_from": str(source), "run__max_steps": 5} | change)
    assert not (tmp_path / "checkpoints").exists()


def test_another_base_and_a_damaged_source_are_refused(llama, source, tmp_path):
    options = {"run__max_steps": 5, "run__init_from": str(tmp_path / "copy")}
    shutil.copytree(at(source, 4), tmp_path / "copy")
    with pytest.raises(UserError, match=r"model\.path: the weights are not"):
        train(str(source / "model"), tmp_path / "branch", **options)
    with (tmp_path / "copy/__0_0.distcp").open("r+b") as file:
        file.write(bytes(4096))
    with pytest.raises(UserError, match=r"is damaged: __0_0\.distcp"):
        train(llama, tmp_path / "branch", **options)


def test_callbacks_see_each_trained_step_and_a_true_result_ends_the_run(llama, tmp_path):
    (tmp_path / "mine.py").write_text("def stop(metrics):\n    return metrics.pop('step') == 2\n")
    seen = []
    options = {"run__max_steps": 9, "run__callbacks": f"{tmp_path}/mine.py:stop"}
    result = sft(llama, tmp_path / "stopped", held_out=TEXTS[:1], callbacks=[seen.append], **options)
    assert [line["step"] for line in result.metrics] == [0, 1, 2]
    assert seen == result.metrics[1:]
    assert torch.equal(weights(result.output_dir), weights(sft(llama, tmp_path / "short").output_dir))


@pytest.mark.parametrize("error", [ZeroDivisionError, SystemExit])
def test_the_step_is_saved_when_a_callback_raises(llama, tmp_path, error):
    def fail(metrics):
        raise error

    with pytest.raises(error):
        sft(llama, tmp_path, callbacks=[fail])
    assert state_of(tmp_path, 1)["unlogged"] is None
    assert [line["step"] for line in sft(llama, tmp_path).metrics] == [1, 2]


RANKS = """
import os, sys
sys.path.insert(0, {tests!r})
from test_branching import sft

def stop(metrics):
    print("called on rank", os.environ["RANK"], flush=True)
    return metrics["step"] == 3

options = dict(run__init_from={source!r}, run__max_steps=9, strategy__name="fsdp")
sft({model!r}, {folder!r} + "/stopped", callbacks=[stop], **options)
sft({model!r}, {folder!r} + "/failed", callbacks=[lambda metrics: 1 / 0], **options)
"""


@pytest.mark.full
def test_two_ranks_branch_from_one_and_agree_on_a_callbacks_outcome(llama, tmp_path):
    first = sft(llama, tmp_path / "first", run__max_steps=1).output_dir
    script = tmp_path / "job.py"
    script.write_text(
        RANKS.format(tests=str(Path(__file__).parent), source=str(first), model=llama, folder=str(tmp_path))
    )
    process = start(2, script)
    output = finish(process)
    assert process.returncode != 0 and "ZeroDivisionError" in output, output
    assert (output.count("called on rank 0"), output.count("called on rank 1")) == (2, 0)
    assert state_of(tmp_path / "failed", 2)["step"] == 2
    sft(llama, first, run__max_steps=3)
    assert torch.allclose(weights(tmp_path / "stopped"), weights(first), atol=1e-4)
