"""Files and layouts -> prompts."""

import csv
import json
import re
from collections import Counter

import chat_families
import datasets
import numpy as np
import pandas
import pytest
import tiny
from helpers import dataset_of, validated
from hypothesis import given
from hypothesis import strategies as st

from lightrft_like import UserError
from lightrft_like.config import DataConfig, ModelConfig
from lightrft_like.data.encoding.encoder import Encoder
from lightrft_like.data.files.tables import read_json
from lightrft_like.data.order import Order
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.rewards import get

ROWS = [{"question": 'Is 1,5 "big"; or\nnot?', "answer": "007"}, {"question": "Größe?", "answer": "2024-01-01"}]
LINES = [json.dumps(row) for row in ROWS]


def turn(role, text):
    return f"<|turn|>{role}\n{text}<|end|>\n"


def chat(*turns):
    return "<s>" + "".join(turn(*pair) for pair in turns) + "<|turn|>assistant\n"


def contents(dataset):
    groups = [dataset.group(row) for row in np.concatenate(validated(dataset).rows).tolist()]
    return [(group.prompt.text, group.example.columns.get("answer")) for group in groups]


def write_csv(path, separator=",", above=(), header=("question", "answer"), encoding="utf-8"):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=separator).writerows(
            [*above, header, ROWS[0].values(), [], ROWS[1].values(), ["", ""]]
        )


WRITERS = {
    "a.jsonl": lambda p: p.write_text("\n".join(LINES)),
    "windows.JSONL": lambda p: p.write_text("\r\n\r\n".join(LINES) + "\r\n\r\n", encoding="utf-8-sig"),
    "lines.json": lambda p: p.write_text("\n".join(LINES)),
    "array.json": lambda p: p.write_text(json.dumps(ROWS, indent=2), encoding="utf-8-sig"),
    "array.jsonl": lambda p: p.write_text(json.dumps(ROWS)),
    "wrapped.json": lambda p: p.write_text(json.dumps({"version": 1, "data": ROWS})),
    "a[1].parquet": lambda p: datasets.Dataset.from_list(ROWS).to_parquet(p.open("wb")),
    "a.csv": write_csv,
    "excel.csv": lambda p: write_csv(p, ";", [["Question"], []], ("Question ", "ANSWER"), "utf-8-sig"),
    "fenced.csv": lambda p: (write_csv(p, above=[["```csv"]]), p.write_bytes(p.read_bytes() + b"```\n")),
    "pandas.csv": lambda p: pandas.DataFrame(ROWS).to_csv(p),
    "pandas.json": lambda p: pandas.DataFrame(ROWS, index=[7, 3]).to_json(p),
    "pandas.PARQUET": lambda p: pandas.DataFrame(ROWS, [7, 3], dtype="category").to_parquet(p, compression="gzip"),
    "long-lines.jsonl": lambda p: p.write_text("\n".join(json.dumps(row | {"note": "é" * 9000}) for row in ROWS)),
    "a.tsv": lambda p: write_csv(p, "\t"),
    "saved": lambda p: datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(p),
}
EXPECTED = [(chat(("user", row["question"])), row["answer"]) for row in ROWS]


@pytest.mark.parametrize("name", WRITERS)
def test_every_way_of_saving_gives_the_same_prompts(llama, tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert contents(dataset_of(llama, tmp_path / name)) == EXPECTED


@pytest.mark.parametrize(
    "cell", ["1200.5", "1.2005E+03", "1,200.5", "1200.50", " 1200.5 ", "\uff11\uff12\uff10\uff10.5"]
)
def test_a_number_is_the_same_answer_however_a_spreadsheet_spells_it(llama, tmp_path, cell):
    (tmp_path / "a.csv").write_text(f'question,answer\nq,"{cell}"', encoding="utf-8")
    ((_, answer),) = contents(dataset_of(llama, tmp_path / "a.csv"))
    assert get("math")(["It is 1200.5", "It is 1.2005"], [answer] * 2) == [1, 0]
    assert get("choice")(["B", "A"], ["1.0"] * 2, [["x", "y"]] * 2) == [1, 0]


def test_lines_are_found_in_any_order_across_blocks(tmp_path):
    rows = [{"prompt": "é" * size} for size in np.random.default_rng(0).integers(1, 3000, 60).tolist()]
    (tmp_path / "a.jsonl").write_text("\r\n\n".join(map(json.dumps, rows)))
    table, order = read_json(tmp_path / "a.jsonl"), [*range(60), *np.random.default_rng(1).permutation(60).tolist()]
    assert [table.row(index) for index in order] == [rows[index] for index in order]


def test_objects(llama):
    table = datasets.Dataset.from_list(ROWS[::-1]).select([1, 0])
    for given_rows in (ROWS, table, datasets.DatasetDict(train=table), table.to_pandas()):
        assert contents(dataset_of(llama, given_rows)) == EXPECTED


def test_a_hub_id_goes_to_datasets_with_its_subset(llama, monkeypatch):
    sets = {("owner/name", "main"): datasets.DatasetDict(test=datasets.Dataset.from_list(ROWS))}
    monkeypatch.setattr(datasets, "load_dataset", lambda *key, split: sets[key])
    assert contents(dataset_of(llama, None, role="eval", eval={"path": "owner/name", "subset": "main"})) == EXPECTED


def test_a_folder_or_a_split_column_keeps_held_out_rows_out_of_training(llama, tmp_path):
    (tmp_path / "train-0.jsonl").write_text(LINES[0])
    (tmp_path / "test.jsonl").write_text(LINES[1])
    assert contents(dataset_of(llama, tmp_path)) == EXPECTED[:1]
    assert contents(dataset_of(llama, tmp_path, role="eval")) == EXPECTED[1:]
    (tmp_path / "all.json").write_text(json.dumps([{**ROWS[0], "split": "train"}, {**ROWS[1], "split": "test"}]))
    assert (
        contents(dataset_of(llama, None, train={"path": str(tmp_path / "all.json"), "split": "test"})) == EXPECTED[1:]
    )
    assert contents(dataset_of(llama, tmp_path / "all.json")) == EXPECTED[:1]


USER = [{"role": "user", "content": "q"}]


@pytest.mark.parametrize(
    ("row", "text", "answer"),
    [
        ({"question": "q", "answer": "so\n#### 5"}, "q", "so\n#### 5"),
        ({"prompt": USER, "solution": "5"}, "q", "5"),
        ({"prompt": json.dumps(USER), "answer": 0}, "q", 0),
        ({"prompt": USER, "reward_model": {"ground_truth": "5"}, "extra_info": {"answer": "long"}}, "q", "5"),
        ({"prompt": [{"from": "user", "value": "q"}], "final_answer": "5"}, "q", "5"),
        ({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "5"}]}, "q", "5"),
        ({"instruction": "q", "input": "x", "output": "5"}, "q\nx", "5"),
        ({"question": "q", "choices": ["x", "y"], "answer": "y"}, "q\n(A) x\n(B) y", "y"),
        ({"prompt": repr(USER), "system": float("nan")}, "q", None),
        ({"question": "q", "choices": str(np.array(["x y", "it's"]))}, "q\n(A) x y\n(B) it's", None),
        ({"question": "q", "options": {"A": "x", "B": "y"}}, "q\n(A) x\n(B) y", None),
        ({"question": "q", "context": "c", "answer": float("nan")}, "c\n\nq", None),
        ({"prompt": "Use the <video> tag"}, "Use the <video> tag", None),
    ],
)
def test_layouts(llama, row, text, answer):
    assert contents(dataset_of(llama, [row])) == [(chat(("user", text)), answer)]


def test_a_prompt_that_ends_with_the_assistant_is_continued(llama):
    dataset = dataset_of(llama, [{"prompt": [*USER, {"role": "assistant", "content": "Well,"}]}])
    assert dataset.group(0).prompt.text == chat(("user", "q")) + "Well,"


def test_mapped_columns_and_the_system_prompt(llama):
    rows = [{"Task": "q", "meta": {"gold": 1}}, {"Task": [{"role": "system", "content": "own"}, *USER]}]
    dataset = dataset_of(llama, rows, columns={"prompt": "task", "answer": "meta.gold"}, system_prompt="s")
    assert contents(dataset) == [
        (chat(("system", "s"), ("user", "q")), 1),
        (chat(("system", "own"), ("user", "q")), None),
    ]
    assert dataset.example(0).prompt == "q"


@pytest.mark.parametrize(
    ("prompt", "templated", "expected"),
    [("q", True, chat(("user", "q"))), (chat(("user", "q")), True, chat(("user", "q"))),
     (chat(("user", "q"))[3:], True, chat(("user", "q"))), ("q", False, "<s>q")],
)  # fmt: skip
def test_a_prompt_is_rendered_once_and_has_one_bos(llama, prompt, templated, expected):
    ids = dataset_of(llama, [{"prompt": prompt}], chat_template=templated).group(0).prompt.ids
    assert tiny.make_tokenizer().decode(ids) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES[0] + '\n\n{"question": \n', "a.jsonl, row 2 (line 3): not valid JSON"),
        ("a.jsonl", "oops\n" + LINES[0], "a.jsonl, row 1 (line 1): not valid JSON"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt" "b"}]', "a.json, line 3"),
        ("a.jsonl", '{"title": "a"}', "no prompt among the columns ['title']"),
        ("a.jsonl", '{"prompt": " "}', "'prompt' is empty"),
        ("a.jsonl", '{"prompt": 5}', "must hold text"),
        ("a.jsonl", '{"prompt": [{"role": "boss", "content": "a"}]}', "unknown role 'boss'"),
        ("a.jsonl", '{"prompt": "a", "image": "a.png"}', "takes no image"),
        ("a.jsonl", '{"prompt": "a\\ud800"}', "not valid Unicode"),
        ("a.jsonl", json.dumps({"prompt": "a" * 200}), "row 1 (line 1): it has 220 tokens, and the limit is 100"),
        ("a.jsonl", '{"prompt": "a", "tools": [{"name": "f"}]}', "would leave out its tools"),
        ("a.jsonl", "", "no usable rows"),
        ("a.csv", "prompt,answer\na,1\nb,c,2\n", "a.csv, row 2 (line 3): 3 fields"),
        ("a.csv", 'prompt,answer\n"a,1\nb,2\n', "a.csv, line 2: a quoted field"),
        ("a.csv", "prompt\nGröße".encode("latin-1"), "not UTF-8"),
        ("a.csv", "prompt;answer\na;1.200,5", "row 1 (line 2): its answer, '1.200,5', may have a decimal comma"),
        ("a.tsv", "prompt\tanswer\na\t1,000\nb\t3,5", "row 2 (line 3): its answer, '3,5', may have a decimal comma"),
        ("a.csv", "prompt,answer\na,#DIV/0!", "the spreadsheet error #DIV/0!"),
        ("a.json", '```json\n["a"]\n```', "near '```json"),
        ("a.jsonl", '{"prompt": "a"}\r{"prompt": "b"}', '"a"}\\r{'),
        ("a.jsonl", LINES[0].encode("utf-16"), "not UTF-8"),
        ("a.jsonl", '"a"\n"' + "a" * 81 + '"', "row 2 (line 2): it has 101 tokens"),
        ("a.jsonl", '"a"\n"a\\ud800"', "row 2 (line 2): its text is not valid Unicode"),
        ("a.parquet", "nonsense", "not a readable parquet"),
        ("a.xlsx", "", "unknown format"),
    ],
)
def test_bad_input_is_named(llama, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=re.escape(message)):
        validated(dataset_of(llama, tmp_path / name, limit=100))


def test_rows_are_dropped_on_request_and_counted(llama):
    found = validated(dataset_of(llama, [{"prompt": "a" * 200}, *ROWS, {}], limit=100, drop_invalid=True))
    assert (found.rows[0].tolist(), found.dropped) == ([1, 2], 2)


@given(st.integers(1, 30), st.integers(0, 5))
def test_each_pass_visits_every_row_once_from_any_position(size, seed):
    order = Order([np.arange(size)], None, seed, True)
    rows = order.take(0, 3 * size)
    assert all(sorted(rows[start : start + size]) == list(range(size)) for start in (0, size, 2 * size))
    assert Order([np.arange(size)], None, seed, True).take(size + 1, 3 * size) == rows[size + 1 :]
    assert size < 10 or rows[:size] != rows[size : 2 * size]


def test_sources_are_mixed_by_weight_and_each_is_used_evenly():
    rows = Order([np.arange(5), np.arange(5, 100)], [3, 1], 0, True).take(0, 400)
    assert all(abs(sum(row < 5 for row in rows[start : start + 20]) - 15) <= 1 for start in range(0, 400, 20))
    assert {count for row, count in Counter(rows).items() if row < 5} == {60}
    assert len(set(rows)) == 100


def trained_text(dataset):
    group = dataset.group(0)
    (rollout,) = group.rollouts
    ids = (group.prompt.ids + rollout.ids)[-len(rollout.mask) :]
    return dataset.encoder.tokenizer.decode([i for i, trained in zip(ids, rollout.mask, strict=True) if trained])


DIALOGUE = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(["s", "s", "b", "é", "c"])]


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"text": "a b"}, {}, "a b</s>"),
        ({"prompt": "q", "completion": "a"}, {}, "a<|end|>"),
        ({"prompt": "q:", "completion": " a"}, {"chat_template": False}, " a</s>"),
        ({"question": "q", "answer": 5}, {"system_prompt": "s"}, "5<|end|>"),
        ({"content": "a b"}, {"columns": {"text": "content"}}, "a b</s>"),
        ({"prompt": "s", "messages": DIALOGUE}, {}, "s<|end|>é<|end|>"),
        ({"messages": DIALOGUE}, {}, "s<|end|>é<|end|>"),
        ({"prompt": DIALOGUE[:3], "completion": DIALOGUE[3:4]}, {}, "é<|end|>"),
        ({"instruction": "q", "output": "a", "history": [["h", "i"]]}, {}, "i<|end|>a<|end|>"),
    ],
)
def test_supervised_rows_train_the_assistants_turns_and_their_end_markers(llama, row, settings, expected):
    assert trained_text(dataset_of(llama, [row], supervised=True, **settings)) == expected


def test_a_template_that_drops_earlier_thinking(llama, tmp_path):
    turns = [{**m, "content": f"<think>a</think>{m['content']}a"} if i % 2 else m for i, m in enumerate(DIALOGUE)]
    visible = "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    (tmp_path / "t.jinja").write_text(tiny.TEMPLATE.replace("{{ m.content }}", visible))
    encoder = Encoder(Pretrained(ModelConfig(path=llama, chat_template=str(tmp_path / "t.jinja"))), DataConfig())
    first = "<s><|turn|>user\ns<|end|>\n<|turn|>assistant\n"
    assert chat_families.shown(encoder, chat_families.group_of(encoder, {"messages": turns})) == [
        f"{first}«<think>a</think>sa<|end|>»",
        f"{first}sa<|end|>\n<|turn|>user\nb<|end|>\n<|turn|>assistant\n«<think>a</think>éa<|end|>»",
    ]


def test_the_index_column_of_pandas_does_not_make_a_row_the_header(llama, tmp_path):
    (tmp_path / "a.csv").write_text(",question,answer,type\n0,What is 1+1?,2,text\n1,And 2+2?,4,text\n")
    dataset = dataset_of(llama, tmp_path / "a.csv")
    assert [dataset.group(row).example.prompt for row in range(len(dataset))] == ["What is 1+1?", "And 2+2?"]
