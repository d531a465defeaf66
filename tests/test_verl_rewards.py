"""Reward functions with verl's signature."""

import asyncio
import json
from functools import partial

import datasets
import numpy as np
import pytest
from fastapi.testclient import TestClient
from helpers import read_lines, settings_for, trajectories

import lightrft_like
from lightrft_like.cli import main
from lightrft_like.config import MediaConfig, ServerConfig
from lightrft_like.data.types import Example
from lightrft_like.errors import UserError
from lightrft_like.rewards.base import group_of
from lightrft_like.rewards.loading import resolve
from lightrft_like.rewards.protocol import write_native
from lightrft_like.rewards.scorer import Scorer
from lightrft_like.tools.serve import Batcher, Service

ROWS = [
    {
        "data_source": "sums",
        "prompt": [{"role": "user", "content": f"{index} + 1?"}],
        "reward_model": {"style": "rule", "ground_truth": str(index + 1)},
        "extra_info": {"index": index},
    }
    for index in range(4)
]


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert data_source == "sums" and int(ground_truth) == extra_info.pop("index") + 1
    return {"score": len(solution_str) + int(ground_truth), "acc": ground_truth == "1", "pred": solution_str}


def group(texts, **columns):
    return group_of(Example([{"role": "user", "content": "?"}], [], "?", columns), texts)


def scored(function, sampled):
    logged = Scorer(resolve(function)).score([sampled], 1, 1)
    return [rollout.reward for rollout in sampled.rollouts], dict(logged)


def test_each_sample_is_one_call_with_verls_arguments():
    calls = []

    def takes_all(solution_str, **kwargs):
        calls.append({"solution_str": solution_str, **kwargs})
        return np.float32(len(solution_str))

    assert scored(takes_all, group(["a", "bc"], answer="a worked solution", **ROWS[2])) == ([1, 2], {})
    assert calls[1] == {"data_source": "sums", "solution_str": "bc", "ground_truth": "3", "extra_info": {"index": 2}}
    episode = group(["b"], answer="7")
    episode.rollouts[0].turns = [{"role": role, "content": role} for role in ("assistant", "tool", "assistant")]
    scored(takes_all, episode)
    assert calls[2] == {
        "solution_str": "assistant\ntool\nassistant",
        "ground_truth": "7",
        "extra_info": {"num_turns": 4},
    }


def test_missing_columns_defaults_and_bound_options():
    def whole(data_source, solution_str, ground_truth, extra_info):
        return data_source is None and extra_info == {} and solution_str == ground_truth

    def short(solution_str, ground_truth, *, bonus, method="strict"):
        return bonus if (solution_str, method) == (ground_truth, "strict") else 0

    assert scored(whole, group(["7", "8"], answer="7"))[0] == [1, 0]
    assert scored(partial(short, bonus=3), group(["7", "8"], answer="7"))[0] == [3, 0]
    with pytest.raises(UserError, match="'short' takes 'bonus'"):
        Scorer(resolve(short))
    with pytest.raises(UserError, match="a dict without 'score'"):
        scored(lambda solution_str: {"reward": 1}, group(["7"]))


def test_async_calls_run_together():
    barrier = asyncio.Barrier(3)

    async def waits(data_source, solution_str, ground_truth, extra_info):
        await asyncio.wait_for(barrier.wait(), 30)
        return {"score": int(solution_str), "odd": np.bool_(int(solution_str) % 2), "steps": [1, 2]}

    assert scored(waits, group(["1", "2", "3"])) == ([1, 2, 3], {"odd": [1, 0, 1]})


def test_in_train_eval_and_doctor(llama, tmp_path, capsys):
    data = str(tmp_path / "train.parquet")
    datasets.Dataset.from_list(ROWS).to_parquet(data)
    settings = settings_for(llama, tmp_path / "run", run__max_steps=1, rollout__prompts_per_step=4)
    assert lightrft_like.train(settings, compute_score, data).metrics[-1]["logged/acc"] == 0.25
    lines = trajectories(tmp_path / "run")
    assert len(lines) == 16 and all(line["reward"] == len(line["completion"]) + line["row"] + 1 for line in lines)

    settings = {"model": {"path": llama}, "run": {"output_dir": str(tmp_path)}, "rollout": {"max_new_tokens": 3}}
    result = lightrft_like.evaluate(settings, compute_score, data)
    assert result.summary["logged/acc"] == 0.25
    assert all(line["extras"]["pred"] == line["completion"] for line in read_lines(result.output_dir / "samples.jsonl"))

    flags = ["--model.path", llama, "--data.train", data, "--run.output_dir", str(tmp_path / "other"), "--prompts", "0"]
    assert main(["doctor", *flags, "--rewards", f"{__name__}:compute_score"]) == 0
    assert "an empty answer: compute_score 2.5" in capsys.readouterr().out


def test_behind_the_reward_server():
    app = Service(Batcher(Scorer(resolve(compute_score)), 64), ServerConfig(), token=None).app
    body = json.loads(json.dumps(write_native([group(["a", "bc"], **ROWS[0])], MediaConfig())))
    reply = TestClient(app, base_url="http://127.0.0.1").post("/", json=body).json()
    assert reply["rewards"] == [2, 3] and reply["extra_logs"]["acc"] == 1
