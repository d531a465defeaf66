"""What a checkpoint rests on: its own files, the base model, the rows, the settings and the user's code."""

import json
import logging
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers
from helpers import ROWS, dataset_of, low_ids, settings_for, stock_model, untimed, weights
from launch import run_cases
from PIL import Image
from safetensors.torch import load_file, save_file

import lightrft_like
from lightrft_like import UserError
from lightrft_like.cli import main
from lightrft_like.config import load_config
from lightrft_like.config.code_fingerprints import code_fingerprint
from lightrft_like.config.commands import Rates, SftTrainerConfig
from lightrft_like.config.importing import import_function
from lightrft_like.data.fingerprints import data_fingerprint
from lightrft_like.distributed import World
from lightrft_like.runs import checksums, model_fingerprints
from lightrft_like.runs.model_fingerprints import weights_fingerprint


def sft(path, folder, rows=ROWS, **overrides):
    options = {"data__rows_per_step": 2, "run__save_every": 1} | overrides
    return lightrft_like.sft(settings_for(str(path), folder, True, **options), rows)


def export(source, target, *flags):
    return main(["export", str(source), str(target), *map(str, flags)])


def zero_4_kb(file):
    with file.open("r+b") as stored:
        stored.seek(max(0, file.stat().st_size // 2 - 2048))
        stored.write(bytes(4096))


def change_one_weight(file):
    tensors = load_file(file)
    tensors[max(tensors)].view(-1)[3] += 0.01
    save_file(tensors, file, {"format": "pt"})


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).iterdir()}


def swap_two_tokens(folder):
    stored = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = stored["model"]["vocab"]
    vocabulary["~"], vocabulary["^"] = vocabulary["^"], vocabulary["~"]
    (folder / "tokenizer.json").write_text(json.dumps(stored))


def stretch_positions(folder):
    settings = json.loads((folder / "config.json").read_text())
    settings["rope_parameters"] |= {"rope_type": "linear", "factor": 2.0}
    (folder / "config.json").write_text(json.dumps(settings))


EDITS = {
    "'rope_parameters' in config.json is": stretch_positions,
    "the weights are": lambda base: change_one_weight(base / "model.safetensors"),
    "the tokenizer is": swap_two_tokens,
    "the chat template is": lambda base: (base / "chat_template.jinja").write_text("Hello. " + tiny.TEMPLATE),
}


def test_another_base_is_refused_and_the_same_one_may_move(llama, tmp_path, capsys):
    base, run = tmp_path / "base", tmp_path / "run"
    shutil.copytree(llama, base)
    sft(base, run, model__lora_rank=2)
    result = contents(run / "model")
    for what, edit in EDITS.items():
        shutil.copytree(llama, base, dirs_exist_ok=True)
        edit(base)
        with pytest.raises(UserError, match=f"{what} not what .*step-000002 was trained with"):
            sft(base, run, model__lora_rank=2)
        for flags in ((), ("--base", base), ("--no-merge",)):
            assert export(run, tmp_path / "wrong", *flags) == 2
            assert what in capsys.readouterr().err
    assert contents(run / "model") == result
    assert not (tmp_path / "wrong").exists()

    stock_model(llama).double().save_pretrained(saved_again := tmp_path / "saved again", max_shard_size="50KB")
    tiny.make_tokenizer().save_pretrained(saved_again)
    assert export(run, tmp_path / "exported/model", "--base", saved_again) == 0
    assert torch.equal(weights(tmp_path / "exported"), weights(run))
    assert len(sft(llama, run, model__lora_rank=2, run__max_steps=3).metrics) == 3


def test_another_adapter_or_critic_is_refused(llama, tmp_path):
    adapter = sft(llama, tmp_path / "first", model__lora_rank=2, run__max_steps=1).output_dir / "adapter"
    critic = shutil.copytree(llama, tmp_path / "critic")
    options = {"model__adapter": str(adapter), "model__critic_path": str(critic), "algorithm__name": "ppo"}
    settings = settings_for(llama, tmp_path / "run", run__max_steps=1, **options)
    lightrft_like.train(settings, [low_ids], ROWS)
    change_one_weight(critic / "model.safetensors")
    with pytest.raises(UserError, match=r"model\.critic_path: the critic's weights are not"):
        lightrft_like.train(settings, [low_ids], ROWS)
    assert export(tmp_path / "run", tmp_path / "needs no critic") == 0
    change_one_weight(adapter / "adapter_model.safetensors")
    with pytest.raises(UserError, match=r"model\.adapter: the adapter is not"):
        lightrft_like.train(settings, [low_ids], ROWS)
    assert export(tmp_path / "run", tmp_path / "exported") == 2


@pytest.mark.parametrize("budget", [2**28, 2000])
def test_the_fingerprint_of_weights_follows_their_values_and_not_their_files(llama, tmp_path, monkeypatch, budget):
    monkeypatch.setattr(model_fingerprints, "SAMPLED_VALUES", budget)
    monkeypatch.setattr(model_fingerprints, "_BLOCK_VALUES", 8)
    expected, tensors = weights_fingerprint(llama, "key"), load_file(Path(llama, "model.safetensors"))
    stock_model(llama).save_pretrained(tmp_path / "shards", max_shard_size="20KB")
    assert len(list(tmp_path.glob("shards/*.safetensors"))) > 2
    assert weights_fingerprint(str(tmp_path / "shards"), "key") == expected
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    assert weights_fingerprint(str(tmp_path), "key") == expected
    for name in tensors:
        save_file(tensors | {name: tensors[name] * 1.001}, tmp_path / "model.safetensors")
        assert weights_fingerprint(str(tmp_path), "key") != expected
    (tmp_path / "model.safetensors").write_bytes(bytes(100))
    with pytest.raises(UserError, match=r"key: cannot load .*model\.safetensors"):
        weights_fingerprint(str(tmp_path), "key")


def test_only_a_sample_of_a_large_base_is_read(tmp_path, monkeypatch):
    size = 2**30  # a sparse file, which takes no room
    header = {"weight": {"dtype": "BF16", "shape": [size // 2], "data_offsets": [0, size]}}
    encoded = json.dumps(header).encode().ljust(256)
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.truncate(file.tell() + size)
    monkeypatch.setattr(model_fingerprints, "SAMPLED_VALUES", 2**20)

    def peak_kilobytes():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    before = peak_kilobytes()
    weights_fingerprint(str(tmp_path), "key")
    assert peak_kilobytes() - before < size / 1024 / 4


def test_the_users_files_outlast_reruns_pruning_and_sweeping(llama, tmp_path):
    options = {"model__lora_rank": 2, "optim__ema_decay": 0.5, "run__keep_checkpoints": 1}
    sft(llama, tmp_path, run__max_steps=1, **options)
    mine = ["model/notes.txt", "model/gguf/q4.gguf", "model-ema/a.txt", "adapter/a.txt", ".download.partial"]
    mine += ["model/README.md", "adapter/README.md"]
    mine += [f"checkpoints/{name}" for name in ("step-000001/a", "step-000003/a", "step-7/state.json", ".a.1.partial")]
    ours = [".model.partial/config.json", "checkpoints/.step-000002.partial/.metadata", ".config.yaml.12.partial"]
    for name in [*mine, *ours, "adapter/tokenizer_config.json"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("mine")
    first = weights(tmp_path)
    for steps in (1, 3, 4):
        sft(llama, tmp_path, run__max_steps=steps, **options)
        assert [(tmp_path / name).read_text() for name in mine] == ["mine"] * len(mine)
    assert not any((tmp_path / name).exists() for name in ours)
    assert (tmp_path / "adapter/kept-tokenizer_config.json").read_text() == "mine"
    assert [path.parent.name for path in tmp_path.glob("checkpoints/*/*.distcp")] == ["step-000004"]
    assert export(tmp_path, tmp_path / "exported/model") == 0
    assert torch.equal(weights(tmp_path), weights(tmp_path / "exported"))
    assert not torch.equal(weights(tmp_path), first)


def test_a_finished_job_says_so_and_rewrites_only_a_result_that_is_not_good(llama, tmp_path, caplog):
    sft(llama, tmp_path, run__max_steps=1)
    stale = shutil.copytree(tmp_path / "model", tmp_path / "stale")
    sft(llama, tmp_path)
    assert "trained nothing" not in caplog.text
    (tmp_path / "model/generation_config.json").write_text("{}")
    result, expected = contents(tmp_path / "model"), weights(tmp_path).clone()
    sft(llama, tmp_path)
    assert "trained nothing" in caplog.text
    assert contents(tmp_path / "model") == result
    for harm in (zero_4_kb, Path.unlink, lambda file: shutil.copytree(stale, file.parent, dirs_exist_ok=True)):
        harm(tmp_path / "model/model.safetensors")
        sft(llama, tmp_path)
        assert torch.equal(weights(tmp_path), expected)


@pytest.fixture(scope="module")
def replay_run(llama, tmp_path_factory):
    def train(folder):
        settings = settings_for(llama, folder, algorithm__replay_groups=1, run__save_every=1)
        return lightrft_like.train(settings, [low_ids], ROWS).output_dir

    return train, train(tmp_path_factory.mktemp("whole"))


def edit_the_position(file):
    file.write_text(file.read_text().replace('"position": 4', '"position": 5'))


@pytest.mark.parametrize(
    ("file", "harm"),
    [
        *((name, zero_4_kb) for name in ("__0_0.distcp", ".metadata", "state.json", "experience.json")),
        ("__0_0.distcp", Path.unlink),
        ("state.json", edit_the_position),
    ],
)
def test_damage_is_named_and_an_earlier_checkpoint_serves(replay_run, tmp_path, caplog, capsys, file, harm):
    train, whole = replay_run
    run = shutil.copytree(whole, tmp_path / "run")
    shutil.rmtree(run / "model")
    harm(run / "checkpoints/step-000002" / file)
    message = f"step-000002 is damaged: {file}"
    assert export(run / "checkpoints/step-000002", tmp_path / "named") == 2
    assert message in capsys.readouterr().err
    assert (
        export(run, tmp_path / "latest/model") == export(whole / "checkpoints/step-000001", tmp_path / "1/model") == 0
    )
    assert torch.equal(weights(tmp_path / "latest"), weights(tmp_path / "1"))
    assert message in caplog.text

    caplog.clear()
    train(run)
    assert message in caplog.text
    assert torch.equal(weights(run), weights(whole))
    assert untimed(run) == untimed(whole)
    assert (run / "checkpoints/damaged-step-000002/state.json").exists()


def test_a_run_whose_checkpoints_are_all_damaged_is_left_alone(replay_run, tmp_path):
    train, whole = replay_run
    run = shutil.copytree(whole, tmp_path / "run")
    for file in run.glob("checkpoints/*/*.distcp"):
        zero_4_kb(file)
    with pytest.raises(UserError, match=r"(?s)step-000002 is damaged.*step-000001 is damaged"):
        train(run)
    assert untimed(run) == untimed(whole)
    assert contents(run / "model") == contents(whole / "model")


def test_two_ranks_share_the_checking_and_agree_with_one(llama, tmp_path, capsys):
    run = tmp_path / "run"
    expected = weights(sft(llama, run).output_dir).clone()
    shutil.rmtree(run / "model")
    zero_4_kb(run / "checkpoints/step-000002/__0_0.distcp")  # the second of two files, so rank 1 reads it
    options = {"strategy__name": "fsdp", "run__save_every": 1, "data__rows_per_step": 2}
    output = run_cases(2, tmp_path, [{"path": llama, "folder": run, "supervised": True, **options}])
    assert "step-000002 is damaged: __0_0.distcp" in output
    assert torch.allclose(weights(run), expected, atol=1e-4)

    assert export(run / "checkpoints/step-000002", tmp_path / "whole") == 0
    zero_4_kb(run / "checkpoints/step-000002/__1_0.distcp")
    assert export(run / "checkpoints/step-000002", tmp_path / "damaged") == 2
    assert "step-000002 is damaged: __1_0.distcp" in capsys.readouterr().err


def test_each_block_is_read_by_one_rank(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "BLOCK_BYTES", 100)
    content = np.random.default_rng(0).bytes(950)
    (tmp_path / "file").write_bytes(content)
    shares = []
    monkeypatch.setattr(World, "concatenate", lambda _, values: shares.append(values) or [0] * 10)
    for rank in range(3):
        checksums.file_checksums(tmp_path, {"file": 950}, World(rank, 3))
    assert [len(share) for share in shares] == [3, 3, 4]
    assert [value for share in shares for value in share] == [
        zlib.crc32(content[start : start + 100]) for start in range(0, 950, 100)
    ]


def cells(value):
    """Each kind of cell, with `value` somewhere deep in it."""
    wave = np.zeros(5000, np.float32)
    wave[2500] = value  # where numpy's own printing leaves values out
    picture = Image.new("RGB", (8, 8))
    picture.putpixel((4, 4), (value, 0, 0))
    return [
        ["a", value],
        {"tests": [{"output": value}]},
        {(0, 1): value},
        {"a", "b", str(value)},
        {"bytes": bytes([0, value]), "path": None},
        {"array": wave, "sampling_rate": 16000},
        torch.tensor(wave).bfloat16(),
        np.int64(value),
        np.array([{"a": value}]),
        picture,
        Path(str(value), "a.png"),
    ]


def test_the_fingerprint_of_data_covers_every_kind_of_cell(llama):
    def fingerprint(cell):
        return data_fingerprint(dataset_of(llama, [ROWS[0], {**ROWS[1], "extra": cell}]), World())

    for first, again, changed in zip(cells(1), cells(1), cells(2), strict=True):
        assert fingerprint(first) == fingerprint(again) != fingerprint(changed), first
    assert fingerprint(object()) == fingerprint(object())


def test_a_changed_list_column_is_refused(llama, tmp_path):
    sft(llama, tmp_path, [{**row, "tests": ["a", "b"]} for row in ROWS], run__max_steps=1)
    with pytest.raises(UserError, match=r"data\.train: its rows have changed"):
        sft(llama, tmp_path, [{**row, "tests": ["a", "c"]} for row in ROWS])


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_a_run_keeps_its_defaults_but_not_a_setting_that_was_removed(llama, tmp_path, monkeypatch, has_checkpoint):
    def train(steps, **optim):
        tree = {"model": {"path": llama}, "optim": optim, "run": {"output_dir": str(tmp_path), "max_steps": steps}}
        return lightrft_like.sft(tree, ROWS)

    train(1, weight_decay=0.1)
    first_rate = load_config(tmp_path / "config.yaml").optim.learning_rate
    if not has_checkpoint:
        shutil.rmtree(tmp_path / "checkpoints")
        shutil.rmtree(tmp_path / "model")
    monkeypatch.setattr(SftTrainerConfig, "learning_rates", Rates(0.5, 0.5))
    with pytest.raises(UserError, match=r"new folder\n  optim.weight_decay: was 0.1, is now 0.0$"):
        train(2)
    assert [line["learning_rate"] for line in train(2, weight_decay=0.1).metrics] == [first_rate] * 2


CODE = """
import functools
import re

LIMIT = 100
WEIGHTS = {"low": LIMIT / 100}
PATTERN = re.compile("a+")
STEPS = 2
calls = []


@functools.cache
def is_low(token):
    return token < LIMIT


class Scale:
    factor = 3

    def __call__(self, value):
        return self.factor * value


scale = Scale()


def shaped(completion_ids, bonus=0.5, **_):
    calls.append(PATTERN.pattern)
    return [scale(sum(map(is_low, ids))) * WEIGHTS["low"] + bonus for ids in completion_ids]


def length(completion_ids, **_):
    return [len(ids) - 1 for ids in completion_ids]
"""


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("+ bonus", "- bonus", True),
        ("bonus=0.5", "bonus=0.6", True),
        ("token < LIMIT", "token > LIMIT", True),
        ("LIMIT = 100", "LIMIT = 90", True),
        ("LIMIT / 100", "LIMIT / 10", True),
        ("a+", "b+", True),
        ("factor = 3", "factor = 4", True),
        ("factor * value", "factor + value", True),
        ("import re", "import re  # a comment\n\n", False),
        ("STEPS = 2", "STEPS = 3", False),
        ("len(ids) - 1", "len(ids)", False),
    ],
)
def test_the_fingerprint_of_code_covers_what_the_function_uses(tmp_path, old, new, counts):
    def load(name, code):
        (tmp_path / name).write_text(code)
        return import_function(f"{tmp_path / name}:shaped", "rewards")

    before = code_fingerprint(function := load("before.py", CODE))
    function([[1, 2]])
    assert code_fingerprint(function) == before
    assert (code_fingerprint(load("after.py", CODE.replace(old, new))) != before) == counts


NOTEBOOK = """
limit, weights, cache, calls, count = 2, {"a": 1.0}, {}, [], 0


def from_globals(ids):
    global count
    count += 1
    calls.append(ids)
    cache[len(calls)] = ids
    return weights["a"] * min(ids, limit)


class Grader:
    def __init__(self, sign):
        self.sign, self.seen, self.last = sign, [], None

    def __call__(self, ids):
        self.seen.append(ids)
        self.last = ids
        return self.sign * ids


def make(scale):
    total = 0

    def captured(ids):
        nonlocal total
        total += ids
        return scale * ids

    return captured


from_object, from_closure = Grader(1), make(0.5)
"""


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("from_globals", "= 2,", "= 3,"),
        ("from_globals", "1.0", "2.0"),
        ("from_object", "Grader(1)", "Grader(-1)"),
        ("from_closure", "0.5", "0.6"),
    ],
)
def test_without_a_source_file_settings_count_and_counters_do_not(name, old, new):
    def define(code):
        namespace = {"__name__": "notebook"}
        exec(code, namespace)
        return namespace[name]

    function = define(NOTEBOOK)
    before = code_fingerprint(function)
    function(7)
    assert code_fingerprint(function) == before == code_fingerprint(define(NOTEBOOK))
    assert code_fingerprint(define(NOTEBOOK.replace(old, new))) != before


def test_the_best_step_is_chosen_anew_after_a_reward_has_changed(llama, tmp_path):
    def shifted_by(offset):
        def reward(completion_ids):
            return [offset + ids[0] / 1e3 for ids in completion_ids]

        return reward

    def best_after(steps, offset):
        settings = settings_for(llama, tmp_path, run__max_steps=steps)
        lightrft_like.train(settings, [shifted_by(offset)], ROWS, ROWS[:1])
        return json.loads((tmp_path / f"checkpoints/step-{steps:06d}/state.json").read_text())["best"]["step"]

    assert [best_after(1, 100), best_after(1, 0), best_after(2, 0)] == [1, 1, 2]


def test_an_edited_reward_is_named_and_marks_the_next_step(llama, tmp_path, caplog):
    def train(steps, code):
        caplog.clear()
        (tmp_path / "mine.py").write_text(code)
        settings = settings_for(llama, tmp_path / "run", run__max_steps=steps)
        with caplog.at_level(logging.WARNING):
            return lightrft_like.train(settings, [f"{tmp_path}/mine.py:{name}" for name in ("shaped", "length")], ROWS)

    edited = CODE.replace("+ bonus", "- bonus")
    train(1, CODE)
    train(1, edited)  # it trains nothing, so the mark must wait
    assert "The reward shaped has changed since step 1" in caplog.text
    assert "trained nothing" in caplog.text
    train(3, edited)
    metrics = train(4, edited).metrics
    assert "has changed" not in caplog.text
    assert [line.get("changed") for line in metrics] == [None, ["shaped"], None, None]


def test_an_edited_environment_or_advantage_marks_the_step_too(llama, tmp_path):
    code = """
class Room:
    def reset(self, **_):
        return "Hello."

    def step(self, action):
        return "Bye.", len(action) * 1.0, True


def centred(rewards, **_):
    return (rewards - rewards.mean()) * 1.0
"""
    file = tmp_path / "mine.py"
    options = {"rollout__environment": f"{file}:Room", "algorithm__advantage": f"{file}:centred"}
    for steps, factor in ((1, "1.0"), (2, "2.0")):
        file.write_text(code.replace("1.0", factor))
        result = lightrft_like.train(settings_for(llama, tmp_path / "run", run__max_steps=steps, **options), data=ROWS)
    assert [line.get("changed") for line in result.metrics] == [None, ["Room", "centred"]]


def test_a_result_keeps_the_template_options_and_the_run_still_resumes(llama, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ greeting }}" + tiny.TEMPLATE)
    options = {"model__chat_template": str(template), "data__chat_template_kwargs": {"greeting": "Hello."}}
    sft(llama, tmp_path / "run", run__max_steps=1, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(sft(llama, tmp_path / "run", **options).model_dir)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "?"}], tokenize=False).startswith("Hello.<s>")
