"""A step's records: what the fast paths write, which steps are kept, and how much disk that takes."""

import json
import math
import random
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from helpers import ROWS, low_ids, read_lines, rollout_of, settings_for, trajectories
from tokenizers import Tokenizer, decoders, models

import lightrft_like
from lightrft_like import UserError, load_config
from lightrft_like.config import RunConfig
from lightrft_like.config.commands import for_command
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.types import Group, Prompt, Rollout
from lightrft_like.distributed import World
from lightrft_like.models.loading import empty_model
from lightrft_like.runs import files
from lightrft_like.runs.disk import disk_use
from lightrft_like.runs.text_metrics import reflections, repetition
from lightrft_like.runs.trajectories import TrajectoryWriter, keeps_step
from lightrft_like.trainers import trajectories as recording
from lightrft_like.trainers.setup import footprint_of


def test_repetition_is_the_share_of_runs_that_a_set_has_seen():
    generator = random.Random(0)
    for _ in range(300):
        alphabet = generator.sample(range(2**18), generator.randint(1, 4))
        ids = generator.choices(alphabet, k=generator.randint(0, 60))
        runs = [tuple(ids[start : start + 4]) for start in range(len(ids) - 3)]
        assert repetition(ids) == pytest.approx(1 - len(set(runs)) / len(runs) if runs else 0)


def test_reflections_are_whole_words():
    whole = re.compile(r"\b(?:let me (?:think|reconsider)|actually|wait|correction|mistake|wrong|rethink)\b", re.I)
    pieces = ["Wait", "wrong", "let me ", "think", "re", "reconsider", "actually", "mistake", "correction", "é", "_"]
    generator = random.Random(0)
    for _ in range(500):
        text = "".join(generator.choices([*pieces, " ", " ", " ", ",", "\n"], k=12))
        assert reflections(text, []) == len(whole.findall(text))


def sentencepiece_like():
    pieces = ["▁a", "b", "▁", "▁▁c", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    core.decoder = decoders.Sequence(list(steps))
    characters = [[4 + byte for byte in character.encode()] for character in "\n€é😀"]
    return core, [[0], [1], [2], [3], *characters]


def byte_level():
    core = tiny.make_tokenizer().backend_tokenizer
    whole = [core.encode(text, add_special_tokens=False).ids for text in ("a", " ", "€", "😀", "\ufffd", "</s>")]
    return core, [*whole, whole[3][:2], whole[2][1:]]


@pytest.mark.parametrize("make", [sentencepiece_like, byte_level])
def test_the_tokens_texts_add_up_to_the_response(make):
    (core, units), generator = make(), random.Random(0)
    for _ in range(300):
        ids = [token for unit in generator.choices(units, k=generator.randint(1, 8)) for token in unit]
        texts = recording._token_texts(rollout_of(ids), SimpleNamespace(backend_tokenizer=core))
        assert (len(texts), "".join(texts)) == (len(ids), core.decode(ids, skip_special_tokens=False))


def written(folder, rollouts):
    group = Group(Prompt([1], "?"), rollouts)
    lines = recording.lines(1, [group], None)
    recording.add_entropy_and_advantages(lines, [group], [group])
    writer = TrajectoryWriter(folder, RunConfig(), World())
    writer.add(1, lines)
    return writer, files.trajectory_file(folder, 1)


def test_a_line_is_plain_json_whatever_a_sample_holds(tmp_path):
    rollout = Rollout.sampled([5, 6, 7], [-1e-7, -12.345678, -math.inf], "stop")
    rollout.text = 'a\u2028b\x85"}\n\ud800€'
    rollout.extras = {"logprobs": Path("a"), "big": 10**30, "score": math.nan}
    rollout.entropy, rollout.advantages = torch.tensor([0.1, math.nan, 0.3]), torch.arange(6.0)[::2] / 3
    _, path = written(tmp_path, [rollout])
    (text,) = path.read_text(encoding="ascii").splitlines()
    line = json.loads(text, parse_constant=pytest.fail)
    assert (line["completion"], line["completion_ids"]) == (rollout.text, [5, 6, 7])
    assert line["extras"] == {"logprobs": "a", "big": 10**30, "score": None}
    assert (line["logprobs"], line["entropy"]) == ([0, -12.3457, None], None)
    assert line["advantages"] == [0, 0.6667, 1.3333]


def test_a_token_takes_under_28_bytes_beside_its_text(tmp_path):
    generator = np.random.default_rng(0)
    numbers = torch.from_numpy(generator.exponential(0.5, (3, 2000))).float()
    rollout = Rollout.sampled(generator.integers(150_000, size=2000).tolist(), (-numbers[0]).tolist(), "stop")
    rollout.entropy, rollout.advantages = numbers[1], numbers[2] - 0.5
    assert written(tmp_path, [rollout])[1].stat().st_size < 28 * 2000


def test_flush_waits_for_each_file_once_and_raises_what_the_disk_says(tmp_path, monkeypatch):
    rollout = Rollout.sampled([5], [-1.0], "stop")
    rollout.advantages = torch.ones(1)
    writer, path = written(tmp_path, [rollout])

    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(files, "sync", full)
    with pytest.raises(Exception, match="No space left"):
        writer.flush()
    monkeypatch.setattr(files, "sync", (synced := []).append)
    writer.flush()
    writer.flush()
    assert synced == [path]


def test_samples_drawn_for_several_steps_are_kept_if_one_of_those_is_due():
    config = load_config({"model": {"path": "m"}, "rollout": {"sync_every": 2}, "run": {"save_trajectories_every": 10}})
    assert [step for step in range(1, 25, 2) if keeps_step(config, step, 24)] == [1, 9, 19, 23]
    with pytest.raises(UserError, match="save_trajectories_every has no effect"):
        load_config({"model": {"path": "m"}, "run": {"save_trajectories": False, "save_trajectories_every": 2}})


def size_of(*folders):
    return sum(path.stat().st_size for folder in folders for path in folder.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Large enough that its weights outweigh the files around them."""
    return tiny.save_text_model(tmp_path_factory.mktemp("wide"), intermediate_size=2048)


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("train", {"algorithm__name": "ppo", "optim__ema_decay": 0.9, "rollout__max_new_tokens": 40}),
        ("sft", {}),
        ("ilql", {}),
    ],
)
def test_the_estimate_of_disk_use_is_near_that_of_a_real_run(command, options, wide, tmp_path):
    config = settings_for(wide, tmp_path, command != "train", run__max_steps=3, run__save_every=1, **options)
    prompt_tokens = 0
    if command == "train":
        lightrft_like.train(config, [low_ids], ROWS)
        prompt_tokens = np.mean([len(line["prompt_ids"]) for line in trajectories(tmp_path)])
    else:
        rows = [{"prompt": row["prompt"], "completion": row["answer"], "reward": float(row["answer"])} for row in ROWS]
        getattr(lightrft_like, command)(config, data=rows)
    pretrained = Pretrained(config.model)
    parameters = empty_model(config.model, pretrained).num_parameters()
    use = disk_use(
        config, command, footprint_of(for_command(config, command), pretrained), parameters, 3, prompt_tokens
    )
    # The third checkpoint was whole before the first was removed.
    assert use.checkpoints == pytest.approx(size_of(tmp_path / "checkpoints") * 3 / 2, rel=0.1)
    assert use.export == pytest.approx(size_of(*tmp_path.glob("model*")), rel=0.1)
    actual = size_of(tmp_path / "trajectories")
    assert actual <= use.trajectories <= 1.5 * actual


def test_a_run_keeps_some_steps_and_builds_no_lines_for_the_others(llama, tmp_path, monkeypatch):
    built, lines = [], recording.lines
    monkeypatch.setattr(recording, "lines", lambda step, *rest: built.append(step) or lines(step, *rest))
    settings = settings_for(llama, tmp_path, run__max_steps=5, run__save_trajectories_every=3)
    lightrft_like.train(settings, [low_ids], ROWS)
    assert built == files.trajectory_steps(tmp_path / "trajectories") == [1, 3, 5]
    assert all(line["advantages"] and line["entropy"] for line in trajectories(tmp_path))
    assert all("repetition" in line for line in read_lines(tmp_path / "metrics.jsonl"))
