"""Jobs that are killed, signalled, starved or started twice."""

import fcntl
import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import launch
import pytest
import torch
from helpers import ROWS, low_ids, relative_error, settings_for, trajectories, untimed, weights
from launch import finish, start, train_case, wait_for, write_cases

import lightrft_like
from lightrft_like import TrainingError, UserError
from lightrft_like.errors import Interrupted
from lightrft_like.models.actor import Actor

PPO = {"algorithm__name": "ppo", "algorithm__kl_target": 0.01, "optim__updates_per_step": 2, "optim__ema_decay": 0.9}


def assert_identical(folder, expected):
    assert untimed(folder) == untimed(expected)
    assert trajectories(folder) == trajectories(expected)
    assert torch.equal(weights(folder), weights(expected))


def steps_logged(folder):
    path = folder / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def kill_tree(process):
    """torchrun puts each rank in a session of its own."""
    children = subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True, text=True).stdout.split()
    for pid in [*map(int, children), process.pid]:
        os.kill(pid, signal.SIGKILL)
    finish(process)


@pytest.mark.parametrize(
    ("ranks", "strategy", "kills"),
    [
        (1, "ddp", 3),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [(1, "ddp", 20), (2, "fsdp", 4), (2, "deepspeed", 4)]
        ),
    ],
)
def test_kill_9_at_random_moments_changes_nothing(llama, tmp_path, ranks, strategy, kills):
    def begin(name):
        case = {"path": llama, "folder": tmp_path / name, "evaluate": True, "strategy__name": strategy, **PPO}
        case |= {"run__max_steps": 4 * kills + 8, "run__save_every": 2, "run__eval_every": 3}
        arguments = [launch.__file__, write_cases(tmp_path, [case])]
        if ranks > 1:
            return start(ranks, *arguments)
        return subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    finish(begin("whole"))
    rng, folder, torn = random.Random(0), tmp_path / "killed", 0
    for kill in range(kills):
        target, process = steps_logged(folder) + 1, begin("killed")
        wait_for(lambda target=target: steps_logged(folder) >= target, process)
        if kill % 2:
            wait_for(lambda: any(folder.glob("checkpoints/.*.partial")), process)
        else:
            time.sleep(rng.uniform(0, 0.15))
        kill_tree(process) if ranks > 1 else (process.kill(), finish(process))
        torn += any(folder.glob("checkpoints/.*.partial"))
    finish(begin("killed"))
    assert torn
    assert_identical(folder, tmp_path / "whole")


def test_a_disk_that_fills_in_a_save_leaves_the_last_checkpoint_whole(llama, tmp_path):
    train_case(llama, tmp_path / "whole")
    train_case(llama, tmp_path / "full", run__max_steps=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(TrainingError, match="saving failed"):
            train_case(llama, tmp_path / "full")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path / "full/checkpoints") == ["step-000001"]
    train_case(llama, tmp_path / "full")
    assert_identical(tmp_path / "full", tmp_path / "whole")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_in_any_phase_saves_a_state_that_resumes_exactly(llama, tmp_path, monkeypatch, number):
    options = {**PPO, "evaluate": True, "run__max_steps": 3, "run__eval_every": 2, "run__save_every": 0}
    calls, moment = [], None

    def signalling(name):
        method = getattr(Actor, name)

        def call(*arguments):
            calls.append(name)
            if len(calls) == moment:
                signal.raise_signal(number)
            return method(*arguments)

        monkeypatch.setattr(Actor, name, call)

    signalling("forward"), signalling("logits")
    train_case(llama, tmp_path / "whole", **options)
    total, stopped = len(calls), set()
    for moment in range(3 + number % 2, total, 4):
        calls.clear()
        with pytest.raises(Interrupted) as stop:
            train_case(llama, tmp_path / str(moment), **options)
        assert stop.value.code == 128 + number
        stopped.add(max((path.name for path in (tmp_path / str(moment)).glob("checkpoints/*")), default=None))
        train_case(llama, tmp_path / str(moment), **options)
        assert_identical(tmp_path / str(moment), tmp_path / "whole")
    assert len(stopped) == 4


def two_nodes(folder, cases, **environment):
    port, path = launch.free_port(), write_cases(folder, cases)
    return [start(1, launch.__file__, path, port=port, node=(n, 2), env=os.environ | environment) for n in range(2)]


def test_two_nodes_train_together_and_a_signal_to_one_saves_both(llama, tmp_path):
    case = {"path": llama, "folder": tmp_path / "job", "strategy__name": "fsdp", "run__max_steps": 3}
    nodes = two_nodes(tmp_path, [case], MISHAP="hang", MARKER=str(tmp_path / "hanging"))
    wait_for((tmp_path / "hanging").exists, nodes[0])
    nodes[1].terminate()
    assert "".join(finish(node, 60) for node in nodes).count("Stopped after step 1") == 1
    assert os.listdir(tmp_path / "job/checkpoints") == ["step-000001"]
    nodes = two_nodes(tmp_path, [case])
    assert [(finish(node), node.returncode)[1] for node in nodes] == [0, 0]
    train_case(llama, tmp_path / "alone", run__max_steps=3)
    assert relative_error(weights(tmp_path / "job"), weights(tmp_path / "alone")) < 1e-5


def test_a_failure_on_one_node_saves_both_and_is_printed_once(llama, tmp_path):
    nodes = two_nodes(tmp_path, [{"path": llama, "folder": tmp_path / "job"}], MISHAP="raise")
    output = "".join(finish(node, 200) for node in nodes)  # the healthy rank would sleep for 600 seconds
    assert all(node.returncode for node in nodes)
    assert output.count("ZeroDivisionError: the cause") == 1 and "raised on rank 1 of 2" in output
    assert os.listdir(tmp_path / "job/checkpoints") == ["step-000001"]


def test_the_launcher_script_runs_the_command_and_a_mistake_is_printed_once(llama, tmp_path):
    (tmp_path / "a b.jsonl").write_text("\n".join([*map(json.dumps, ROWS), "{"]))
    script = Path(__file__).parents[1] / "examples/launch.sh"
    flags = ["--model.path", llama, "--data.train", "a b.jsonl", "--rewards", "math"]
    job = {"GPUS_PER_NODE": "2", "MASTER_PORT": str(launch.free_port()), "PYTHON": sys.executable}
    done = subprocess.run([script, "train", *flags], cwd=tmp_path, env=os.environ | job, capture_output=True, text=True)
    assert done.returncode
    assert done.stderr.count("error: a b.jsonl, row 7") == 1
    assert "Strategy ddp on 2 cpu rank(s)" in done.stderr


def test_nodes_that_do_not_share_the_folder_are_refused(llama, tmp_path):
    port, cases = launch.free_port(), write_cases(tmp_path, [{"path": llama, "folder": "out"}])
    (tmp_path / "0").mkdir(), (tmp_path / "1").mkdir()
    nodes = [start(1, launch.__file__, cases, port=port, node=(n, 2), cwd=tmp_path / str(n)) for n in range(2)]
    assert "".join(finish(node, 200) for node in nodes).count("rank 1 does not see") == 1


def test_two_jobs_cannot_share_a_folder(llama, tmp_path):
    with (tmp_path / ".lock").open("w") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        with pytest.raises(UserError, match="another job"):
            train_case(llama, tmp_path)


def test_a_run_of_non_finite_gradients_changes_nothing_and_stops_the_job(llama, tmp_path):
    train_case(llama, tmp_path / "one", run__max_steps=1)
    train_case(llama, tmp_path / "two", poisoned=[2])
    assert torch.equal(weights(tmp_path / "one"), weights(tmp_path / "two"))
    with pytest.raises(TrainingError, match="not finite for 3 steps"):
        train_case(llama, tmp_path / "more", poisoned=[2, 3, 4], run__max_steps=9)


@pytest.mark.parametrize(("method", "setting"), [("logits", "rollout.cache_gb"), ("forward", "max_tokens_per_batch")])
def test_out_of_memory_names_the_setting_to_lower(llama, tmp_path, monkeypatch, method, setting):
    def reward(completion_ids, **_):
        monkeypatch.setattr(Actor, method, lambda *_: torch.empty(2**60, dtype=torch.uint8))
        return low_ids(completion_ids)

    with pytest.raises(TrainingError, match=f"out of memory.*{setting}"):
        lightrft_like.train(settings_for(llama, tmp_path), [reward], ROWS)
