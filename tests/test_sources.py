"""Which files and rows a folder, a glob or a `split` column stands for, and a file that changes under a run."""

import bz2
import gzip
import json
import logging
import lzma
import os
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import pyarrow
import pytest
from helpers import dataset_of, low_ids, settings_for, trajectories, validated

from lightrft_like import UserError, train
from lightrft_like.config import Source
from lightrft_like.data.feed import Feed
from lightrft_like.data.files.sources import open_source
from lightrft_like.data.validation import validate
from lightrft_like.distributed import World

COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}
CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: main/test-*}
- config_name: socratic
  data_files:
  - {split: train, path: other/first.jsonl}
---
"""
GSM8K = ["main/train-00000-of-00001.jsonl", "main/test-00000-of-00001.jsonl", "other/first.jsonl"]


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", cache)
    monkeypatch.setattr(datasets.config, "EXTRACTED_DATASETS_PATH", cache / "extracted")


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def fill(folder, names):
    """Each file has one row, whose prompt is the file's name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        compress = COMPRESSORS.get(Path(name).suffix, bytes)
        (folder / name).write_bytes(compress(lines([{"prompt": name}]).encode()))
    return folder


def read(path, role="train", **source):
    tables, _ = open_source(Source(path=str(path), **source), role, ["prompt"])
    return [table.row(index)["prompt"] for table in tables for index in range(len(table))]


@pytest.mark.parametrize(
    ("training", "held_out", "others"),
    [
        (["training.jsonl"], ["testing.jsonl"], []),
        (["train.jsonl", "train2.jsonl", "train_3.jsonl.gz"], ["dev.jsonl"], ["test.jsonl", "notes.jsonl"]),
        (["train-a.jsonl.bz2", "train-b.jsonl.xz"], ["evaluation.jsonl"], []),
        (["a/train.jsonl"], ["a/val1.jsonl"], ["a/.ipynb_checkpoints/train-checkpoint.jsonl", "__old/train.jsonl"]),
        (["train/a.jsonl", "train/b/c.jsonl"], ["test/a.jsonl"], []),
        (["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl"], [], ["train_notes.jsonl"]),
        (["HumanEval.jsonl", "contest.jsonl", "more/latest.jsonl"], [], [".hidden.jsonl"]),
    ],
)
def test_a_folder_gives_the_files_that_datasets_takes(tmp_path, training, held_out, others):
    folder = fill(tmp_path / "set", training + held_out + others)
    theirs = datasets.load_dataset(str(folder))
    assert read(folder) == training == sorted(theirs["train"]["prompt"])
    if held_out:
        assert read(folder, "eval") == held_out == theirs.get("validation", theirs.get("test"))["prompt"]


@pytest.mark.parametrize(
    ("training", "held_out"),
    [("Train.JSONL", "TEST.jsonl"), ("trainset.jsonl", "testset.jsonl"), ("MathTrain.jsonl", "MathTest.jsonl"),
     ("train.jsonl.zst", "testmini.jsonl"), ("train.jsonl", "held-out.jsonl"), ("train/a.jsonl", "test.jsonl")],
)  # fmt: skip
def test_spellings_that_datasets_does_not_know_are_told_apart_too(tmp_path, training, held_out):
    folder = fill(tmp_path / ".cache" / "test [1]", [training, held_out, "images/train/a.png"])
    assert (read(folder), read(folder, "eval")) == ([training], [held_out])
    assert set(read(folder, split="all")) == {training, held_out}


def test_a_split_of_any_name_can_be_asked_for_and_a_run_is_not_data(tmp_path):
    fill(tmp_path, ["easy.jsonl", "hard-1.jsonl", "out/metrics.jsonl", "out/config.yaml", "out/eval/samples.jsonl"])
    assert read(tmp_path, split="hard") == ["hard-1.jsonl"]
    assert read(tmp_path) == ["easy.jsonl", "hard-1.jsonl"]


def test_a_word_that_all_files_have_is_not_their_split(tmp_path):
    fill(tmp_path, ["eval_tasks_train.jsonl", "eval_tasks_test.jsonl"])
    assert read(tmp_path) == ["eval_tasks_train.jsonl"]
    with pytest.raises(UserError, match=r"are training data: eval_tasks_train\.jsonl"):
        read(tmp_path, "eval")


def test_linked_files_and_folders_are_followed(tmp_path):
    fill(tmp_path / "store", ["data/train.jsonl", "blob"])
    (tmp_path / "set").mkdir()
    (tmp_path / "set/data").symlink_to(tmp_path / "store/data")
    (tmp_path / "set/test.jsonl").symlink_to(tmp_path / "store/blob")
    assert (read(tmp_path / "set"), read(tmp_path / "set", "eval")) == (["data/train.jsonl"], ["blob"])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train-00000-of-00003.jsonl", "train-00002-of-00003.jsonl"], "train-00001-of-00003.jsonl' is missing"),
        (["a-1-of-3.jsonl", "a-3-of-3.jsonl"], "a-2-of-3.jsonl' is missing"),
        (["a-00000-of-00001.jsonl", "a-00000-of-00002.jsonl"], "shards of two different sets"),
        (["data.jsonl", "holdout.jsonl"], "has the splits ['holdout']"),
        (["train/a.jsonl", "train/test.jsonl"], "are held-out data: train/test.jsonl"),
        (["train.jsonl", "test_from_train.jsonl"], "are held-out data: test_from_train.jsonl"),
        (["train.jsonl", "train.csv"], "the same rows in two formats"),
        (["a.txt"], "holds no .jsonl"),
    ],
)
def test_a_folder_that_cannot_be_read_safely_is_refused(tmp_path, names, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(fill(tmp_path, names))


def test_a_compressed_copy_is_read_once_and_a_compressed_shard_is_read_too(tmp_path):
    fill(tmp_path, ["train.jsonl", "train.jsonl.gz"])
    assert read(tmp_path) == ["train.jsonl", "train.jsonl.gz"]
    (tmp_path / "train.jsonl.gz").write_bytes(gzip.compress((tmp_path / "train.jsonl").read_bytes()))
    assert read(tmp_path) == ["train.jsonl"]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_every_format_may_be_compressed_and_a_cut_file_is_refused(tmp_path, suffix):
    parquet = datasets.Dataset.from_list([{"prompt": "a"}, {"prompt": "b"}]).to_pandas().to_parquet()
    for name, content in {"a.csv": b"prompt\na\nb", "a.json": b'[\n"a",\n"b"]', "a.parquet": parquet}.items():
        path = tmp_path / (name + suffix)
        path.write_bytes(COMPRESSORS[suffix](content))
        assert read(path) == ["a", "b"]
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match=f"a.parquet{suffix}: it cannot be unpacked"):
        read(path)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_bomb_is_refused_and_leaves_nothing_behind(tmp_path, suffix):
    (tmp_path / f"a.jsonl{suffix}").write_bytes(COMPRESSORS[suffix](bytes(2**20)) * 10_000)
    with pytest.raises(UserError, match="more than 200 times its size"):
        read(tmp_path)
    assert not any(path.stat().st_size for path in datasets.config.EXTRACTED_DATASETS_PATH.iterdir())


def test_a_subset_comes_from_the_card_or_else_is_a_sub_folder(tmp_path):
    fill(tmp_path, GSM8K)
    assert read(tmp_path, subset="main") == GSM8K[:1]
    with pytest.raises(UserError, match="no subset 'socratic'"):
        read(tmp_path, subset="socratic")
    (tmp_path / "README.md").write_text(CARD)
    for subset in ("main", "socratic"):
        assert read(tmp_path, subset=subset) == datasets.load_dataset(str(tmp_path), subset)["train"]["prompt"]
    assert read(tmp_path, "eval", subset="main") == GSM8K[1:2]
    with pytest.raises(UserError, match=re.escape("has the subsets ['main', 'socratic']")):
        read(tmp_path)


def test_globs(tmp_path, monkeypatch):
    shards = [f"s/part-0000{number}-of-00004.jsonl" for number in (0, 1, 3)]
    monkeypatch.chdir(fill(tmp_path, ["d/train1.jsonl", "d/train2.jsonl.gz", "d/test.jsonl", "d/.x.jsonl", *shards]))
    assert (
        read("d/train*") == read("**/train?.*") == read("d/*", split="train") == ["d/train1.jsonl", "d/train2.jsonl.gz"]
    )
    assert read("d/test*") == ["d/test.jsonl"]  # it was asked for
    assert read(tmp_path / "s/part-0000[01]-*") == shards[:2]
    for pattern, message in {"d/*.jsonl": "held-out data: test.jsonl", "s/*": "00002-of", "x/*": "no file"}.items():
        with pytest.raises(UserError, match=message):
            read(pattern)


def taken(llama, folder, values, role="train", **source):
    """The values of the `split` column in the rows that are used."""
    (folder / "a.jsonl").write_text(lines({"prompt": "q", "Split": value} for value in values))
    dataset = dataset_of(llama, None, role=role, **{role: {"path": str(folder / "a.jsonl"), **source}})
    return [values[row] for row in validated(dataset).rows[0]]


@pytest.mark.parametrize(
    ("values", "training", "held_out"),
    [
        (["training", "test"], ["training"], ["test"]),
        ([" TRAIN", "Testing", "train_2"], [" TRAIN", "train_2"], ["Testing"]),
        (["Train", "hold-out", "DevSet"], ["Train"], ["hold-out", "DevSet"]),
        (["train", "val", "ood", None], ["train"], ["val"]),
        (["train", "ood"], ["train"], None),
        (["train", None], ["train", None], ["train", None]),
        (["test", None], [None], ["test", None]),
        (["train", "val_from_train"], ["train"], ["val_from_train"]),
        (["test", "dev"], None, ["test", "dev"]),
        (["test", "pool"], None, ["test", "pool"]),
        (["algebra", "contest"], ["algebra", "contest"], ["algebra", "contest"]),
    ],
)  # fmt: skip
def test_a_split_column_keeps_held_out_rows_out_of_training(llama, tmp_path, values, training, held_out):
    for role, expected in (("train", training), ("eval", held_out)):
        if expected is None:
            with pytest.raises(UserError, match=f"marks no .* rows; it has .*'{values[1]}'"):
                taken(llama, tmp_path, values, role)
        else:
            assert taken(llama, tmp_path, values, role) == expected


def test_held_out_rows_are_trained_on_request(llama, tmp_path):
    assert taken(llama, tmp_path, ["test", "dev"], split="test") == ["test"]
    assert taken(llama, tmp_path, ["train", "test", None], split="all") == ["train", "test", None]
    with pytest.raises(UserError, match="marks no training rows"):
        validated(dataset_of(llama, [{"prompt": "q", "split": "test"}]))


def test_ranks_that_each_see_other_values_agree_on_the_rows(llama):
    values = ["test", "test", "train", "dev", None, None]
    rows = [{"prompt": "q" if value else "", "split": value} for value in values]
    shares, barrier = {}, threading.Barrier(3, timeout=60)

    def on_rank(rank, dataset):
        def gather(own):
            shares[rank] = own
            barrier.wait()
            return [shares[other] for other in range(3)]

        return validate(dataset, SimpleNamespace(rank=rank, size=3, gather=gather), lambda _: None).rows[0].tolist()

    own = [dataset_of(llama, rows, drop_invalid=True) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(on_rank, range(3), own)) == [[2]] * 3


def test_rows_that_are_both_trained_and_evaluated_are_counted(llama, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightrft_like"), "propagate", True)
    trained = validated(dataset_of(llama, ["a", "b", "c"]))
    trained.warn_of_overlap(validated(dataset_of(llama, ["d"], role="eval")))
    assert "not held out" not in caplog.text
    trained.warn_of_overlap(validated(dataset_of(llama, ["d", "c", "a"], role="eval")))
    assert "2 of the 3 rows in data.eval are trained on too" in caplog.text


def test_a_limited_evaluation_has_rows_of_every_source(llama, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_text(lines([name] * 3))
    found = validated(dataset_of(llama, None, role="eval", eval=[str(tmp_path / f"{name}.jsonl") for name in "ab"]))
    assert (found.eval_rows(2), found.eval_rows(None)) == ([0, 1, 3, 4], [0, 1, 2, 3, 4, 5])


@pytest.mark.parametrize("change", ["rewrite", "append", "empty", "delete"])
def test_a_file_that_changes_stops_the_feed_and_a_touch_or_a_copy_does_not(llama, tmp_path, change):
    path = tmp_path / "a.jsonl"
    path.write_text(lines(f"old {number}" for number in range(8)))
    dataset = dataset_of(llama, path, drop_invalid=True, shuffle=False)
    feed = Feed(dataset, validated(dataset), World(), seed=0)
    os.utime(path, (1, 1))
    assert feed.load([0], [])[0].example.prompt == "old 0"
    shutil.copy(path, tmp_path / "copy").replace(path)
    assert feed.load([1], [])[0].example.prompt == "old 1"
    os.utime(path, (2, 2))
    content = path.read_text()
    path.write_text({"rewrite": content.replace("old", "new"), "append": content + '"more"'}.get(change, ""))
    if change == "delete":
        path.unlink()
    with pytest.raises(UserError, match=r"a\.jsonl: (the file changed|it can no longer be read)"):
        feed.load([2], [])
    feed.close()


def test_a_run_whose_file_is_rewritten_saves_and_resumes_on_the_old_rows(llama, tmp_path):
    path, old = tmp_path / "a.jsonl", lines(f"old {number}" for number in range(12))
    path.write_text(old)
    calls = []

    def rewriting(completion_ids, **_):
        calls.append(1)
        if len(calls) == 2:
            path.write_text(old.replace("old", "new"))
        return low_ids(completion_ids)

    config = settings_for(llama, tmp_path / "out", run__max_steps=5, data__train=str(path), data__drop_invalid=True)
    with pytest.raises(UserError, match=r"a\.jsonl: the file changed"):
        train(config, rewards=[rewriting])
    last = max(line["step"] for line in trajectories(tmp_path / "out"))
    assert [int(folder.name.split("-")[1]) for folder in (tmp_path / "out/checkpoints").glob("step-*")] == [last]
    path.write_text(old)
    train(config, rewards=[rewriting])
    samples = trajectories(tmp_path / "out")
    assert {line["step"] for line in samples} == {1, 2, 3, 4, 5}
    assert all("old" in str(line["prompt"]) for line in samples)


def test_lines_longer_than_a_piece_are_indexed_whole(tmp_path):
    sizes = [2**20 - 3, 2**20 - 2, 5, *np.random.default_rng(0).integers(1, 2**22, 3).tolist()]
    prompts = ["x" * size for size in sizes]
    (tmp_path / "a.jsonl").write_text("\n \n".join(" " * (size % 2 * 2**21) + f'"{"x" * size}"' for size in sizes))
    assert read(tmp_path / "a.jsonl") == prompts
