"""What the report is made from and what it says. The page itself is driven in test_report_page.py."""

import json
import logging
import re
import shutil
import struct
import subprocess
import sys

import launch
import numpy as np
import pytest
import tiny_media
import torch
import transformers
from helpers import ROWS, low_ids, read_lines, rollout_of, settings_for, stock_distribution, stock_model, trajectories

import lightrft_like
from lightrft_like import UserError
from lightrft_like.config.base import shareable
from lightrft_like.data.types import Group, Prompt
from lightrft_like.runs import monitor
from lightrft_like.runs.report import page, samples
from lightrft_like.runs.report.history import History, numbers
from lightrft_like.runs.report.verdict import change, judge
from lightrft_like.tools.report import report
from lightrft_like.trainers import summaries
from lightrft_like.trainers import trajectories as recording


def data_of(path):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', path.read_text())[1])


def half_tied(completion_ids, answer, **_):
    """Rows with an even answer give all their samples the same reward."""
    return [own if int(a) % 2 else 0.5 for own, a in zip(low_ids(completion_ids), answer, strict=True)]


SKIPPING = {"algorithm__kl_coef": 0, "rewards": ["test_report:half_tied"], "rollout__prompts_per_step": 6}


def assert_tokens_are_right(path, folder):
    """Entropies are the stock model's, also for samples that the update skipped, and advantages the paper's."""
    model, lines = stock_model(path), [line for line in trajectories(folder) if line["step"] == 1]
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    assert len(lines) == 24
    for line in lines:
        rewards = torch.tensor([other["reward"] for other in lines if other["group"] == line["group"]])
        advantage = float((line["reward"] - rewards.mean()) / (rewards.std() + 1e-6))
        assert line["advantages"] == pytest.approx([advantage] * len(line["completion_ids"]), abs=2e-4)
        assert "".join(line["tokens"]) == tokenizer.decode(line["completion_ids"])
        assert len(line["tokens"]) == len(line["completion_ids"])
        logprobs = stock_distribution(model, line["prompt_ids"], line["completion_ids"]).detach()
        assert line["entropy"] == pytest.approx((-logprobs.exp() * logprobs).sum(1).tolist(), abs=6e-4)
    assert read_lines(folder / "metrics.jsonl")[0]["tied_groups"] == 0.5


@pytest.fixture(scope="module")
def finished(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    launch.train_case(llama, folder, **SKIPPING)
    return folder


def test_trajectories_hold_each_tokens_text_entropy_and_advantage(llama, finished):
    assert_tokens_are_right(llama, finished)


def test_tokens_are_right_when_another_rank_trains_them(llama, tmp_path):
    layouts = {"ddp": {}, "ulysses": {"strategy__sequence_parallel": 2}}
    cases = [{"path": llama, "folder": tmp_path / name, **SKIPPING, **layouts[name]} for name in layouts]
    launch.run_cases(
        2, tmp_path, [case | {"run__max_steps": 1, "strategy__max_tokens_per_batch": 40} for case in cases]
    )
    for name in layouts:
        assert_tokens_are_right(llama, tmp_path / name)
        assert len(data_of(tmp_path / name / "report.html")["groups"]) == 6


def test_samples_that_wait_for_a_later_step_have_no_credit_yet(llama, tmp_path):
    options = {"rollout__sync_every": 2, "optim__updates_per_step": 2}
    launch.train_case(llama, tmp_path, **options)
    known = [(line["entropy"] is not None, line["advantages"] is not None) for line in trajectories(tmp_path)]
    assert known == [(True, True)] * 8 + [(False, False)] * 8


def test_a_character_of_several_tokens_stays_whole(llama):
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    ids = tokenizer.encode("a€</s>é", add_special_tokens=False)[:-1]
    assert recording._token_texts(rollout_of(ids), tokenizer) == ["a", "", "", "€", "</s>", "\ufffd"]


def test_repetition_and_reflection():
    turns = [{"role": "assistant", "content": "Fine."}, {"role": "tool", "content": "wrong"}]
    episode = rollout_of([1, 2, 9, 9, 9, 9, 9, 9, 3], turns=turns)
    episode.mask[2:8] = False
    looping = rollout_of([1, 2] * 4, text="Wait, that is WRONG.")  # of its 5 runs of four, 2 are new
    group = Group(Prompt([]), [looping, rollout_of([1, 2, 3, 4, 5], text="The waiter awaits."), episode])
    record = summaries.of_samples([group], [])
    assert (record["repetition"], record["reflection"]) == pytest.approx((3 / 5 / 3, 1 / 3))


NOISES = {
    "normal": lambda random, steps: random.normal(size=steps),
    "rare": lambda random, steps: random.binomial(32, 0.005, steps) / 32,
    "heavy": lambda random, steps: random.standard_cauchy(steps),
}


@pytest.mark.parametrize("trials", [20, pytest.param(500, marks=pytest.mark.full)])
@pytest.mark.parametrize("noise", NOISES)
def test_noise_is_not_called_learning(noise, trials):
    random = np.random.default_rng(0)
    found = [change(NOISES[noise](random, steps))[0] for steps in (12, 40, 500) for _ in range(trials)]
    expected = len(found) / 1000
    assert max(found.count(1), found.count(-1)) <= 1 + expected + 3 * expected**0.5


def verdict_of(settings=(), extra=(), **columns):
    defaults = {"reward_std": 0.3} if "reward" in columns else {}
    history = History({"step": s + 1, **defaults, **dict(zip(columns, row, strict=True))}
                      for s, row in enumerate(zip(*columns.values(), strict=True)))  # fmt: skip
    for record in extra:
        history.add(record)
    return judge(history, dict(settings))


def noisy(*stretches, spread=0.05):
    means = np.concatenate([np.linspace(*stretch) for stretch in stretches])
    return (means + np.random.default_rng(1).normal(0, spread, len(means))).tolist()


def evaluations(rows, *means):
    return [
        {"step": step, "eval/reward": mean, "eval/reward_std": (mean * (1 - mean)) ** 0.5}
        | {"eval/count": rows, "eval/unscored": 0}
        for step, mean in enumerate(means)
    ]


@pytest.mark.parametrize(
    ("given", "headline"),
    [
        ({"reward": noisy((0.2, 0.6, 30))}, "The run is learning"),
        ({"reward": noisy((0.2, 0.9, 50), (0.9, 0.9, 950))}, "The run is learning"),
        ({"reward": noisy((0.4, 0.4, 300))}, "no clear sign"),
        ({"reward": [0.1, 0.5, 0.9]}, "too early"),
        ({"reward": noisy((0.6, 0.2, 30))}, "getting worse"),
        ({"reward": noisy((0.1, 0.9, 40), (0.9, 0.9, 60), (0.5, 0.5, 10))}, "mixed"),
        ({"reward": noisy((0.2, 0.6, 30)), "settings": {"data.shuffle": False}}, "no clear sign"),
        ({"reward": noisy((0.2, 0.6, 30)), "extra": evaluations(500, 0.5, 0.3)}, "mixed"),
        ({"reward": [0.3, 0.4], "extra": evaluations(500, 0.3, 0.5)}, "The run is learning"),
        ({"reward": [0.3, 0.4], "extra": evaluations(20, 0.3, 0.5)}, "too early"),
        ({"reward": [0.3, 0.4], "extra": evaluations(3, 0.0, 1.0)}, "too early"),
        ({"loss": noisy((2, 1, 20))}, "The run is learning"),
        ({"loss": noisy((2, 1, 20)), "eval/loss": noisy((2, 3, 20))}, "mixed"),
    ],
)
def test_the_verdict(given, headline):
    assert headline in verdict_of(**given).headline


def test_the_evidence_never_argues_with_the_headline():
    """Ten steps are too few for the training reward to count by itself, and the held-out reward decides."""
    rising = [0.3, 0.5, 0.3, 0.9, 0.6, 1.0, 1.0, 0.9, 1.0, 1.0]
    verdict = verdict_of(reward=rising, extra=evaluations(200, 0.3, 0.9))
    assert [verdict.headline, *verdict.evidence] == [
        "The run is learning.",
        "Held-out reward, on 200 rows, rose from 0.3 (step 0) to 0.9 (step 1).",
        "Training reward also rose from 0.367 (steps 1 to 3) to 0.967 (steps 8 to 10).",
    ]
    verdict = verdict_of(reward=noisy((0.6, 0.2, 30)), extra=evaluations(20, 0.3, 0.35))
    assert verdict.status == "worse"
    assert verdict.evidence[1] == "Held-out reward, on 20 rows, was 0.3 (step 0) and then 0.35 (step 1)."
    assert "too few or too noisy" in verdict_of(reward=rising).evidence[0]


def test_a_reward_that_was_edited_to_pay_more_is_not_called_learning():
    rewards = noisy((0.2, 0.2, 20), (0.8, 0.8, 20))
    assert verdict_of(reward=rewards).status == "learning"
    changed = [["mine"] if step == 21 else None for step in range(1, 41)]
    verdict = verdict_of(reward=rewards, changed=changed)
    assert verdict.status == "unclear" and "from 21 on" in verdict.evidence[-1]
    assert numbers({"step": 21, "reward": 1.0, "changed": ["mine"]}) == {"reward": 1.0}  # what trackers get


FLAT = noisy((0.4, 0.4, 12))


@pytest.mark.parametrize(
    ("given", "flag"),
    [
        ({"reward": FLAT, "truncated": [0.9] * 6 + [0.3] * 6, "entropy": noisy((2, 1, 12))}, None),
        ({"reward": [0.0] * 4, "reward_std": [0.0] * 4}, "every sample of the last 4 steps got 0. Check"),
        ({"reward": FLAT, "reward_std": [0.0] * 12}, None),  # one sample a step
        ({"reward": FLAT, "tied_groups": [1.0] * 12}, "constant within each group"),
        ({"reward": FLAT, "reward/a": FLAT, "reward/format": [1.0] * 12}, "'format' is constant"),
        ({"reward": FLAT, "truncated": [0.1] * 6 + [0.8] * 6}, "Most answers are truncated: 80%"),
        ({"reward": FLAT, "truncated": [1.0] * 12, "settings": {"rollout.max_new_tokens": 1}}, None),
        ({"reward": FLAT, "entropy": [2.0] * 6 + [0.1] * 6}, "Entropy is collapsing, from 2 to 0.1"),
        (
            {
                "reward": FLAT,
                "reward/a": FLAT,
                "reward/judge": [0.5] * 12,
                "settings": {"rewards.1.name": "judge", "rewards.1.mode": "pairwise"},
            },
            None,
        ),
        ({"reward": noisy((0.9, 0.9, 60), (0.5, 0.5, 10)), "settings": {"data.shuffle": False}}, None),
        ({"loss": [3, 2, 1], "eval/loss": [3, 2, 2.5]}, "overfitting"),
    ],
)
def test_the_flags(given, flag):
    assert [flag in text for text in verdict_of(**given).flags] == [True] * bool(flag)


def test_the_page_is_written_as_the_run_goes_and_reads_each_group_once(llama, tmp_path, monkeypatch):
    seen, reads, read = [], [], samples.Samples._group

    def watching(completion_ids, **_):
        if (path := tmp_path / "report.html").exists():
            seen.append(data_of(path)["runs"][0]["curves"]["reward"][0])
        return low_ids(completion_ids)

    monkeypatch.setattr(samples.Samples, "_group", lambda self, *place: reads.append(place) or read(self, *place))
    monkeypatch.setattr(monitor, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(monitor, "_SHARE", float("inf"))
    lightrft_like.train(settings_for(llama, tmp_path, run__max_steps=3), [watching], ROWS)
    assert seen == [[1], [1, 2]]
    assert len(reads) == len(set(reads))
    monkeypatch.setattr(monitor, "_LEAST_SECONDS", 1e9)
    lightrft_like.train(settings_for(llama, tmp_path, run__max_steps=6), [watching], ROWS)
    assert seen[2:] == [[1, 2, 3], [1, 2, 3, 4], [1, 2, 3, 4]]
    assert {group["step"] for _, group in data_of(tmp_path / "report.html")["groups"]} == {1, 2, 3, 4, 5, 6}


def test_a_failure_to_show_something_does_not_stop_training(media_model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(recording, "preview", lambda *_: 1 / 0)
    monkeypatch.setattr(monitor, "write_report", lambda *_: [][0])
    rows = [{"prompt": "what?", "image": tiny_media.make_media("image", 0)}]
    with caplog.at_level(logging.WARNING):
        result = lightrft_like.train(settings_for(media_model("qwen2.5-vl"), tmp_path), [low_ids], rows)
    assert len(result.metrics) == 2
    assert (caplog.text.count("leaves out some image"), caplog.text.count("Could not write to report.html")) == (1, 1)
    assert data_of(report([tmp_path], None))["groups"][0][1]["previews"] == [None]


def test_the_command_takes_a_moved_run_in_mid_write_and_needs_no_torch(finished, tmp_path):
    moved = shutil.copytree(
        finished, tmp_path / "moved", ignore=shutil.ignore_patterns("model", "checkpoints", "*.html")
    )
    with (moved / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "rew')
    shutil.copy(moved / "trajectories/step-000002.jsonl", moved / "trajectories/step-000003.jsonl")
    script = "import sys; from lightrft_like.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, "report", moved], check=True)
    assert data_of(moved / "report.html")["groups"] == data_of(finished / "report.html")["groups"]
    rewards = [line["reward"] for line in read_lines(finished / "metrics.jsonl")]
    assert data_of(moved / "report.html")["runs"][0]["curves"]["reward"] == [[1, 2], pytest.approx(rewards, rel=1e-3)]


def test_a_long_run_is_thinned_to_the_bound(finished, tmp_path, monkeypatch):
    shutil.copy(finished / "config.yaml", tmp_path)
    (tmp_path / "trajectories").mkdir()
    line = trajectories(finished)[0] | {"tokens": ["é"] * 4500, "completion_ids": [5] * 4500}
    line |= {"entropy": None, "advantages": [1.0] * 4500, "previews": ["../../config.yaml"]}
    (tmp_path / "metrics.jsonl").write_text("".join(f'{{"step": {s}, "reward": {s}}}\n' for s in range(1, 1201)))
    (tmp_path / "one").write_text(json.dumps(line) + "\n")
    for step in range(1, 1201):
        (tmp_path / f"trajectories/step-{step:06d}.jsonl").hardlink_to(tmp_path / "one")
    monkeypatch.setattr(page, "MOST_BYTES", 320_000)
    path = report([tmp_path], None)
    data = data_of(path)
    assert 270_000 < path.stat().st_size <= 320_000
    assert data["runs"][0]["curves"]["reward"] == [[*range(3, 1201, 3)], [*range(2, 1200, 3)]]
    assert [group["step"] for _, group in data["groups"]] == [1200, 1, 1025, 513, 257, 769, 129]
    assert data["groups"][0][1]["samples"][0]["turns"][0]["gap"] == [2000, 500] and not data["media"]
    assert "7 groups from 7 of 1200 recorded steps" in path.read_text()


def test_the_command_refuses_what_is_no_run_and_overwrites_only_reports(finished, tmp_path):
    with pytest.raises(UserError, match=r"has no metrics\.jsonl; name the runs in it"):
        report([finished.parent], None)
    (notes := tmp_path / "notes.html").write_text("mine")
    with pytest.raises(UserError, match="exists and is not a report"):
        report([finished], notes)
    assert notes.read_text() == "mine"
    with pytest.raises(UserError, match="cannot write"):
        report([finished], tmp_path)
    for _ in range(2):
        assert report([finished], tmp_path / "new" / "a.html").is_file()
    for name in ("metrics.jsonl", "config.yaml"):
        (tmp_path / name).write_text("[1]\n")
        with pytest.raises(UserError, match=r"cannot read config\.yaml"):
            report([tmp_path], None)


def test_tensorboard_can_join_at_a_resume_and_loses_rolled_back_steps(llama, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def train(**options):
        return lightrft_like.train(settings_for(llama, tmp_path, run__save_every=1, **options), [low_ids], ROWS)

    train(run__max_steps=1)
    train(run__max_steps=2, run__trackers="tensorboard")
    shutil.rmtree(tmp_path / "checkpoints" / "step-000002")
    metrics = train(run__max_steps=3, run__trackers="tensorboard").metrics
    events = EventAccumulator(str(tmp_path / "tensorboard"), purge_orphaned_data=False).Reload()
    for name in ("reward", "reward/low_ids", "step_seconds"):
        assert [(e.step, e.value) for e in events.Scalars(name)] == [
            (m["step"], pytest.approx(m[name])) for m in metrics
        ]


def wandb_history(path):
    """The file is a LevelDB log: blocks of 32 KiB, in which each piece of a record has a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, pieces = path.read_bytes(), 7, b""
    while place + 7 <= len(content):
        _, length, kind = struct.unpack_from("<IHB", content, place)
        pieces, place = pieces + content[place + 7 : place + 7 + length], place + 7 + length
        place += room if (room := -place % 32768) < 7 else 0
        if kind in (1, 4):  # whole, or the last piece
            record, pieces = Record.FromString(pieces), b""
            if record.HasField("history"):
                yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}


def test_wandb_gets_the_metrics_offline_and_keeps_its_id(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    monkeypatch.setattr("sys.argv", ["lightrft-like", "--rewards", "{name: remote, url: 'http://me:SECRET@host'}"])
    import wandb

    try:
        for steps in (1, 2):
            settings = settings_for(llama, tmp_path / "run", run__max_steps=steps, run__trackers=["wandb"])
            metrics = lightrft_like.train(settings, [low_ids], ROWS).metrics
    finally:
        wandb.teardown()
    logs = sorted(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    assert len({path.name for path in logs}) == 1 and b"SECRET" not in logs[-1].read_bytes()
    assert [(row["_step"], row["reward"]) for row in wandb_history(logs[-1])] == [
        (m["step"], m["reward"]) for m in metrics
    ]


def test_a_missing_tracker_is_named_before_the_model_loads(llama, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setattr("lightrft_like.trainers.loop.validate", None)
    with pytest.raises(UserError, match=r"run\.trackers needs wandb.*'\.\[wandb\]'"):
        lightrft_like.train(settings_for(llama, tmp_path, run__trackers="wandb"), [low_ids], ROWS)


def test_what_may_hold_a_password_is_not_shared():
    tree = {"rewards": [{"name": "remote", "url": "http://a:b@c"}], "rollout.engine_options": {"hf_token": "d"}}
    assert shareable(tree) == {"rewards": [{"name": "remote"}]}
