"""Failures outside an update save the last whole step; stuck code is named; the process is left as it was.

Run as a script, this is a job for those tests that need processes of their own.
"""

import asyncio
import ctypes
import json
import logging
import os
import random
import signal
import subprocess
import sys
import threading
import time
import tomllib
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import datasets
import launch
import numpy as np
import pytest
import torch
import transformers
from helpers import ROWS, low_ids, settings_for, trajectories, untimed, weights
from test_reward_server import mock_server

import lightrft_like
from lightrft_like import TrainingError
from lightrft_like.data.dataset import Dataset
from lightrft_like.distributed import stopping, watchdog
from lightrft_like.distributed.watchdog_process import Limits, RankState
from lightrft_like.engines.native.engine import NativeEngine
from lightrft_like.errors import Interrupted
from lightrft_like.experience.maker import ExperienceMaker
from lightrft_like.rewards.calling import Worker, awaited, pause_event_loop, watched_call
from lightrft_like.runs.checkpoints import list_checkpoints
from lightrft_like.runs.folder import RunFolder
from lightrft_like.runs.trajectories import TrajectoryWriter
from lightrft_like.trainers.ppo import PPOTrainer
from lightrft_like.trainers.updates import Updater

RANK, LAST_RANK = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)) - 1
QUICK = Limits(report=0.5, frozen=0.4, blocked=1, heartbeat=0.05)
# Where it fails: the rank, the step or evaluation in which it does, and the step that must then be saved.
FAILURES = {
    "reward": (LAST_RANK, "step 3", 2),
    "reward in evaluation": (LAST_RANK, "evaluation 2", 2),
    "server": (LAST_RANK, "step 2", 1),
    "sys.exit": (LAST_RANK, "step 2", 1),
    "engine": (LAST_RANK, "step 2", 1),
    "data": (LAST_RANK, "evaluation 2", 2),
    "metrics": (0, "step 1", 1),
    "trajectories": (0, "step 1", 1),
}
METHODS = {
    "engine": (NativeEngine, "collect"),
    "data": (Dataset, "group"),
    "metrics": (RunFolder, "add_metrics"),
    "trajectories": (TrajectoryWriter, "_write"),
}


def train(model, folder, failure=None, strategy="ddp"):
    rank, moment, _ = FAILURES.get(failure, (None, None, None))
    # In an object, because a plain value that a reward captures counts as part of its code.
    now = SimpleNamespace(moment=None, failed=False, failure=failure, due=(rank, moment, False))

    def fail_if_due():
        if (RANK, now.moment, now.failed) == now.due:
            now.failed = True
            if now.failure == "sys.exit":
                sys.exit(0)
            raise TrainingError("the server is down") if now.failure == "server" else OSError("the cause")

    def reward(completion_ids):
        if now.failure not in METHODS:
            fail_if_due()
        return low_ids(completion_ids)

    with pytest.MonkeyPatch.context() as patch:

        def before(owner, name, action):
            method = getattr(owner, name)
            patch.setattr(owner, name, lambda *args, **kwargs: action(*args) or method(*args, **kwargs))

        before(PPOTrainer, "step", lambda _, step, feed: setattr(now, "moment", f"step {step}"))
        before(PPOTrainer, "evaluate", lambda _, step, rows: setattr(now, "moment", f"evaluation {step}"))
        if failure in METHODS:
            before(*METHODS[failure], lambda *_: fail_if_due())
        options = {"run__max_steps": 3, "run__eval_every": 2, "run__save_every": 0, "strategy__name": strategy}
        lightrft_like.train(settings_for(model, folder, **options), [reward], ROWS, ROWS[:2])


def fail_and_resume(model, folder, failures, strategy="ddp"):
    """For each failure, what this rank raised and which checkpoints there were then."""
    train(model, folder / "whole", strategy=strategy)
    outcomes = {}
    for failure in failures:
        with pytest.raises(BaseException) as caught:
            train(model, folder / failure, failure, strategy)
        saved = [path.name for path in list_checkpoints(folder / failure / "checkpoints")]
        outcomes[failure] = {"error": "".join(traceback.format_exception(caught.value)), "saved": saved}
        train(model, folder / failure, strategy=strategy)
    return outcomes


def assert_saved_and_resumed(folder, outcomes):
    for failure, outcome in outcomes.items():
        assert outcome["saved"] == [f"step-{FAILURES[failure][2]:06d}"], failure
        assert untimed(folder / failure) == untimed(folder / "whole"), failure
        assert trajectories(folder / failure) == trajectories(folder / "whole"), failure
        assert torch.equal(weights(folder / failure), weights(folder / "whole")), failure


def test_a_failure_outside_an_update_saves_the_last_whole_step(llama, tmp_path):
    outcomes = fail_and_resume(llama, tmp_path, FAILURES)
    assert_saved_and_resumed(tmp_path, outcomes)
    assert all("in fail_if_due" in outcome["error"] for outcome in outcomes.values())


@pytest.mark.parametrize("strategy", ["fsdp", *(pytest.param(s, marks=pytest.mark.full) for s in ("ddp", "deepspeed"))])
def test_a_failure_on_one_of_two_ranks_saves_on_both_and_names_the_rank(llama, tmp_path, strategy):
    job = launch.start(2, __file__, "ranks", llama, tmp_path, strategy)
    output = launch.finish(job)
    assert job.returncode == 0, output[-6000:]
    outcomes = [json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(2)]
    assert_saved_and_resumed(tmp_path, outcomes[0])
    for failure in FAILURES:
        rank = 0 if failure in ("metrics", "trajectories") else 1
        assert f"on rank {rank}" in outcomes[rank][failure]["error"]
        assert "in fail_if_due" in outcomes[rank][failure]["error"]
        assert "PeerFailed" in outcomes[1 - rank][failure]["error"]
    assert "rank 1 may be stuck" in output and "in the reward 'hanging'" in output
    assert not [line for line in output.splitlines() if "rank 0 may be stuck" in line and "'hanging'" in line]


def job_of_two_ranks(model, folder, strategy):
    stopping.GRACE_SECONDS = 0.3
    outcomes = fail_and_resume(model, Path(folder), FAILURES, strategy)
    Path(folder, f"rank-{RANK}.json").write_text(json.dumps(outcomes))

    def hanging(completion_ids):
        time.sleep(2 * RANK)
        return low_ids(completion_ids)

    watchdog.LIMITS = Limits(report=1, heartbeat=0.05)
    lightrft_like.train(settings_for(model, Path(folder, "hang"), run__max_steps=1), [hanging], ROWS)


@pytest.mark.full
def test_a_failure_on_one_of_two_ranks_that_share_an_engine_saves(llama, tmp_path):
    from test_external_engines import require

    require("vllm", ranks=2)
    output = launch.finish(launch.start(2, __file__, "team", llama, tmp_path))
    assert output.count("OSError: the cause") == 1 and "raised on rank 1" in output, output[-6000:]
    assert [path.name for path in list_checkpoints(tmp_path / "checkpoints")] == ["step-000001"]


def job_that_shares_an_engine(model, folder):
    sample = ExperienceMaker.sample

    def failing(self, groups, step):
        if (RANK, step) == (1, 2):
            raise OSError("the cause")
        sample(self, groups, step)

    ExperienceMaker.sample = failing
    options = {"rollout__engine": "vllm", "rollout__tensor_parallel": 2, "rollout__cache_gb": 0.05}
    lightrft_like.train(settings_for(model, folder, data__max_prompt_tokens=100, **options), [low_ids], ROWS)


def test_a_signal_while_the_reward_server_hangs_saves_and_leaves_no_thread_that_delays_the_exit(llama, tmp_path):
    released, before = threading.Event(), set(threading.enumerate())

    def answer(request):
        if len(server.requests) > 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            released.wait(600)
        return 200, {}, json.dumps({"rewards": list(range(8))})

    with mock_server(answer) as server:
        with pytest.raises(Interrupted):
            lightrft_like.train(settings_for(llama, tmp_path), [{"name": "remote", "url": server.url}], ROWS)
        assert all(thread.daemon for thread in set(threading.enumerate()) - before)
        released.set()
    assert [path.name for path in list_checkpoints(tmp_path / "checkpoints")] == ["step-000001"]


def test_a_failure_between_two_updates_of_a_step_saves_nothing(llama, tmp_path, monkeypatch):
    update, updates = Updater.update_actor, []

    def failing(*arguments):
        if len(updates) == 3:
            raise OSError("the cause")
        updates.append(update(*arguments))

    monkeypatch.setattr(Updater, "update_actor", failing)
    with pytest.raises(OSError, match="the cause"):
        lightrft_like.train(settings_for(llama, tmp_path, optim__updates_per_step=2), [low_ids], ROWS)
    assert len(untimed(tmp_path)) == 1 and not list_checkpoints(tmp_path / "checkpoints")


def test_the_watchdog_names_the_stuck_rank_and_not_one_that_waits_or_is_always_slow():
    def state_after(*messages):
        state = RankState(3, Limits(), now=0)
        for now, *message in messages:
            state.receive(message, now)
        return state

    def warnings(state, now):
        state.receive(["heartbeat", "own.py:7, in f"], now)
        return state.warnings(now)

    phase = (0, "begin", 0, "phase", "the reward phase")
    stuck = state_after(phase, (1, "begin", 1, "main call", "the reward 'f'"))
    assert not warnings(stuck, 100)
    assert warnings(stuck, 131) == [
        "warning: rank 3 may be stuck: it has spent 130 s in the reward 'f'. Its main thread is at own.py:7, in f."
    ]
    assert not warnings(stuck, 200) and len(warnings(stuck, 300)) == 1
    assert "in the reward phase" in warnings(state_after(phase), 130)[0]
    assert not warnings(state_after(phase, (1, "begin", 1, "wait", "a collective")), 9999)
    assert not warnings(state_after(phase, (200, "end", 0), (200, "begin", 1, "phase", "the reward phase")), 450)


class Calculator:
    def reset(self):
        return None

    def step(self, action):
        base = 9
        return str(base**base**base), 0, True


def job_that_holds_the_gil(model, folder):
    watchdog.LIMITS = QUICK
    lightrft_like.train(settings_for(model, folder), data=ROWS, environment=Calculator)


def test_an_environment_that_holds_the_gil_is_named_and_sigterm_ends_the_job(llama, tmp_path):
    command = [sys.executable, __file__, "gil", llama, tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        deadline = threading.Timer(600, job.kill)
        deadline.start()
        try:
            warning = next(line for line in job.stderr if "Calculator.step" in line)
            job.terminate()
            rest = job.stderr.read()
        finally:
            deadline.cancel()
            job.kill()
    assert "rank 0 may be stuck" in warning
    assert "cannot leave the function 'Calculator.step'" in rest


def test_a_signal_kills_only_a_rank_that_a_users_function_keeps_from_saving():
    saving, blocked = RankState(0, Limits(), now=0), RankState(0, Limits(), now=0)
    saving.receive(["begin", 0, "call", "a tool that was left behind"], 0)
    blocked.receive(["begin", 0, "main call", "a reward"], 0)
    for state in (saving, blocked):
        state.receive(["heartbeat", ""], 500)
        assert state.call_blocking_signal(500) is None
        state.signalled = 400
    assert saving.call_blocking_signal(500) is None and blocked.call_blocking_signal(500) == "a reward"


def test_sys_exit_in_async_code_is_an_error_and_later_calls_work():
    async def leave():
        sys.exit(3)

    async def leave_in_a_task():
        await asyncio.wait([asyncio.create_task(leave())])
        return "alive"

    with pytest.raises(RuntimeError, match="SystemExit"):
        awaited([watched_call("f", leave)])
    assert awaited([leave_in_a_task()]) == ["alive"]
    pause_event_loop()
    assert awaited([Worker().within(60, lambda: 7)]) == [7]


def test_a_bare_torchrun_command_waits_ten_minutes_for_us_and_as_before_for_others(tmp_path):
    """The entry point is installed as pyproject.toml declares it; torchrun's own parser then gives its settings."""
    declared = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]["entry-points"]
    (info := tmp_path / "lightrft_like-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: lightrft-like\nVersion: 0\n")
    lines = [f"{name} = {target}" for name, target in declared["torchrun.handlers"].items()]
    (info / "entry_points.txt").write_text("\n".join(["[torchrun.handlers]", *lines]))
    script = (
        "import sys; from torch.distributed import run;"
        "print(getattr(run.config_from_args(run.parse_args(sys.argv[1:]))[0], 'shutdown_timeout', None))"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}

    def timeout(module):
        command = [sys.executable, "-c", script, "--nproc-per-node", "2", "-m", module, "train"]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.strip()

    if (ours := timeout("lightrft_like")) == "None":
        pytest.skip("this torch has no such setting")
    assert (ours, timeout("another_trainer")) == ("600", "30")


class MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ["arena", "a", "b", "c", "mapped_bytes", "d", "e", "f", "g", "h"]]


def large_blocks_are_mapped():
    """Then they go back to the system when they are freed. The block is never touched, so it costs no memory."""
    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype = MallocInfo
    before = libc.mallinfo2().mapped_bytes
    block = np.empty(2**31, np.uint8)
    return libc.mallinfo2().mapped_bytes - before >= block.size


def process_state():
    logger = logging.getLogger("lightrft_like")
    wakeup = signal.set_wakeup_fd(-1)
    signal.set_wakeup_fd(wakeup)
    return {
        "malloc": large_blocks_are_mapped(),
        "signals": [signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), wakeup],
        "logging": [logger.level, logger.handlers[:], transformers.logging.get_verbosity()],
        "bars": [transformers.logging.is_progress_bar_enabled(), datasets.are_progress_bars_disabled()],
        "seeds": [random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()],
        "torch": [torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()],
        "descriptors": len(os.listdir("/proc/self/fd")),
        "environment": dict(os.environ),
    }


@pytest.mark.skipif(sys.platform != "linux", reason="it asks glibc")
def test_train_and_evaluate_leave_the_process_as_it_was(llama, tmp_path):
    loops, mapped = [], []

    async def reward(completion_ids):
        loops.append(asyncio.get_running_loop())
        return low_ids(completion_ids)

    def probe(completion_ids):
        mapped.append(large_blocks_are_mapped())
        return [0] * len(completion_ids)

    # Libraries set a few things up when they are first used. This run is in a thread, where signals cannot be caught.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lightrft_like.train, settings_for(llama, tmp_path / "first"), [reward], ROWS).result()
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "rows")
    datasets.enable_progress_bars()
    transformers.set_seed(1234)
    transformers.logging.enable_progress_bar()
    before, threads = process_state(), set(threading.enumerate())
    lightrft_like.train(settings_for(llama, tmp_path / "second"), [reward, probe], tmp_path / "rows")
    settings = {"model": {"path": llama}, "rollout": {"max_new_tokens": 4}, "run": {"output_dir": str(tmp_path)}}
    lightrft_like.evaluate(settings, [reward], ROWS)
    assert process_state() == before
    assert set(threading.enumerate()) <= threads and "async-calls" not in [thread.name for thread in threads]
    assert before["malloc"] and not any(mapped)
    assert len(set(loops)) == 1  # a client that is bound to the loop goes on working


if __name__ == "__main__":
    jobs = {"ranks": job_of_two_ranks, "team": job_that_shares_an_engine, "gil": job_that_holds_the_gil}
    jobs[sys.argv[1]](*sys.argv[2:])
