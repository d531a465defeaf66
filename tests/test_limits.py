"""Input that is too large, too deep or misread is refused by name, and deep pictures stay visible."""

import base64
import csv
import gzip
import io
import json
import os
import re
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import datasets
import numpy as np
import pandas
import pytest
from helpers import dataset_of, validated
from PIL import Image

from lightrft_like import UserError
from lightrft_like.cli import main
from lightrft_like.config import MediaConfig
from lightrft_like.data.media.decoding import decode_image
from lightrft_like.data.types import Media, RowError

DEEP = "[" * 100_000 + "]" * 100_000
# It prints the message for each file in the working directory, with 1 GB of memory beyond what its imports took.
CAPPED = """
import json, resource, sys
from pathlib import Path
import psutil, pyarrow
from helpers import dataset_of, validated
from lightrft_like import UserError, load_config

validated(dataset_of(sys.argv[1], Path("../small.jsonl")))
validated(dataset_of(sys.argv[1], Path("../small.csv")))
assert "datasets" not in sys.modules, "plain files must start without it"
pyarrow.set_cpu_count(1), pyarrow.set_io_thread_count(1)
validated(dataset_of(sys.argv[1], Path("../small.parquet")))
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**30,) * 2)
messages = {}
for path in Path().iterdir():
    try:
        load_config(path) if path.suffix == ".yaml" else validated(dataset_of(sys.argv[1], path, limit=100))
    except UserError as error:
        messages[path.name] = str(error)[:500]
print(json.dumps(messages))
"""


def aliases(level):
    """Twelve levels, each of which uses the one before nine times."""
    levels = [f"a{n}: &a{n} " + level.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 13)]
    return "{" + ", ".join(["a0: &a0 {x: y}", *levels]) + "}"


def write_oversized(folder):
    """Returns what each file's message must say."""
    long, expected = "word " * 6_000_000, {}

    def file(name, message):
        expected[name] = message
        return folder / name

    too_long = "its text has more than 10,000,000 characters, which is the limit"
    file("long.jsonl", "row 1 (line 1): " + too_long).write_text(json.dumps({"prompt": long}))
    file("long.csv", too_long).write_text("prompt\n" + long)
    pandas.DataFrame({"prompt": [long]}).to_parquet(file("long.parquet", too_long))
    file("deep.jsonl", "row 2 (line 2): it is nested more than 64 deep").write_text(f'"a"\n{{"prompt": {DEEP}}}')
    file("deep-first.jsonl", "row 1 (line 1): it is nested more than 64 deep").write_text(DEEP)
    file("deep.json", "nested more than 64 deep").write_text(DEEP)
    with file("deep.csv", "row 1 (line 2): it is nested more than 64 deep").open("w") as text:
        csv.writer(text).writerows([["messages"], [DEEP]])
    file("wide.csv", "more than 200,000 items").write_text('messages\n"[' + "'a'," * 1_000_000 + ']"')
    file("wide.jsonl", "more than 2,000,000 lists").write_text('{"prompt": "a", "x": [' + "[]," * 20_000_000 + "0]}")
    with file("huge.jsonl", "larger than 256 MB").open("wb") as sparse:
        sparse.truncate(2**30 + 2**27)
    file("bomb.jsonl.gz", "more than 200 times its size").write_bytes(gzip.compress(b"a" * 2**24) * 1000)
    pandas.DataFrame({"prompt": [long]}).to_parquet(
        file("bomb.parquet", "more than 200 times its size"), compression="zstd"
    )
    file("aliases.yaml", "100,000 values").write_text(aliases("[{}]"))
    file("merges.yaml", "100,000 values").write_text(aliases("{{<<: [{}]}}"))
    file("text.yaml", "1,000,000 characters").write_text(f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 1000}]")
    file("deep.yaml", "nested more than 32 deep").write_text("a: " + DEEP)
    file("long.yaml", "1,000,000 characters").write_text("a: " + long)
    return expected


def test_oversized_input_is_refused_under_a_memory_cap(llama, tmp_path):
    (tmp_path / "bad").mkdir()
    pandas.DataFrame({"prompt": ["a"]}).to_parquet(tmp_path / "small.parquet")
    (tmp_path / "small.jsonl").write_text('"a"')
    (tmp_path / "small.csv").write_text("prompt\na")
    expected = write_oversized(tmp_path / "bad")
    tests = Path(__file__).parent
    environment = os.environ | {"PYTHONPATH": f"{tests}:{tests.parent}", "HF_DATASETS_CACHE": str(tmp_path / "cache")}
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, llama], cwd=tmp_path / "bad", env=environment, capture_output=True, text=True
    )
    for path in (tmp_path / "bad").iterdir():
        path.unlink()
    assert done.returncode == 0, done.stderr[-2000:]
    messages = json.loads(done.stdout)
    assert messages.keys() == expected.keys()
    for name, message in messages.items():
        assert name in message and expected[name] in message


def test_the_check_gives_up_after_a_thousand_bad_rows_unless_they_are_to_be_dropped(llama):
    rows = [1] * 3000 + ["a"]
    with pytest.raises(UserError, match=r"and at least 995 more rows$"):
        validated(dataset_of(llama, rows))
    assert validated(dataset_of(llama, rows, drop_invalid=True)).dropped == 3000


def test_a_value_on_the_command_line_has_the_limits_of_a_file(capsys):
    assert main(["train", "--model.processor_kwargs", aliases("[{}]")]) == 2
    assert "--model.processor_kwargs: with its aliases written out" in capsys.readouterr().err


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def test_rows_from_python_have_the_same_limits(llama):
    looped, doubled = {"prompt": "a"}, []
    looped["again"] = looped
    for _ in range(40):
        doubled = [doubled] * 100
    for rows, message in [
        ([{"prompt": "a", "x": nested(64)}], "nested more than 64 deep"),
        ([looped], "nested more than 64 deep"),
        ([{"prompt": "a", "x": doubled}], "more than 2,000,000 lists"),
        ([{"prompt": "a", "x": ["x" * 2**20] * 257}], "larger than 256 MB"),
        (datasets.Dataset.from_list([{"prompt": "a " * 6_000_000}]), "more than 10,000,000 characters"),
    ]:
        with pytest.raises(UserError, match=f"row 1: .*{message}"):
            validated(dataset_of(llama, rows))


def test_what_the_model_does_not_read_as_text_may_be_large(llama, media_model, tmp_path):
    row = {"prompt": "a", "tests": "[{" * 6_000_000, "x": nested(63)}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    assert validated(dataset_of(llama, tmp_path / "a.jsonl")).rows[0].tolist() == [0]
    picture = base64.b64encode(saved(np.zeros((32, 32), np.uint8), "PNG") + bytes(9_000_000)).decode()
    content = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{picture}"}}]
    rows = [{"prompt": [{"role": "user", "content": content}]}]
    assert validated(dataset_of(media_model("llava"), rows)).rows[0].tolist() == [0]


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        (r'{"prompt": "q", "answer": "\frac{1}{2}"}', r"(form feed, U+000C) where \frac"),
        (r'{"prompt": "q", "answer": "\text{Monday}"}', r"(tab, U+0009) where \text"),
        (r'{"prompt": "Use \boxed{}."}', r"(backspace, U+0008) where \boxed"),
        (r'{"prompt": [{"role": "user", "content": "2 \times 3"}]}', r"where \times"),
        (r'{"question": "q", "choices": ["$\rho$", "1"]}', r"where \rho"),
        (r'{"prompt": "Let x \neq 0."}', r"where \neq"),
    ],
)
def test_latex_that_json_read_as_a_control_character_is_refused(llama, tmp_path, line, meant):
    (tmp_path / "a.jsonl").write_text(line)
    with pytest.raises(UserError, match=rf"row 1 \(line 1\): .*{re.escape(meant)}"):
        validated(dataset_of(llama, tmp_path / "a.jsonl"))


def test_real_text_keeps_its_control_characters(llama):
    prompts = [
        "end of page\fracing on\f2",
        "N\bNA\bAM\bME\bE 50%\b\b\b\x1b[0m",
        "name\text\ttype\nbuild {\n\text{ a = 1 }\n}",
        "$v +\nu = 3$ \nequal\r\nhours 10%\rhost",
        r"\frac{1}{2} \boxed{3}",
    ]
    dataset = dataset_of(llama, [{"prompt": prompt, "log": "\boxed"} for prompt in prompts])
    assert [dataset.example(row).prompt for row in validated(dataset).rows[0].tolist()] == prompts


def saved(values, kind):
    file = io.BytesIO()
    Image.fromarray(values).save(file, kind)
    return file.getvalue()


def grey(source):
    return np.asarray(decode_image(Media("image", source), MediaConfig()))[..., 0].ravel().tolist()


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        ("float32", [0.2, 0.4, 0.8], [51, 102, 204]),
        ("float32", [10, 100, 200], [10, 100, 200]),
        ("float32", [-1, -0.6, 1], [0, 51, 255]),
        ("float32", [0, 0.001, 0.005], [0, 51, 255]),
        ("float32", [0, 1, 5], [0, 51, 255]),
        ("int32", [10, 100, 200], [10, 100, 200]),
        ("int32", [0, 2**26, 5 * 2**26], [0, 51, 255]),
        ("int32", [-1000, -600, 1000], [0, 51, 255]),
        ("uint16", [2560, 25600, 51200], [10, 100, 200]),
        ("uint16", [0, 819, 4095], [0, 51, 255]),
        ("uint16", [0, 1, 0], [0, 255, 0]),
        ("uint16", [0, 0, 0], [0, 0, 0]),
    ],
)
def test_deep_grey_pictures_stay_visible(dtype, values, expected):
    pixels = np.array([values], dtype)
    assert grey(saved(pixels, "TIFF")) == grey(Image.fromarray(pixels)) == expected
    if dtype == "uint16":
        assert grey(saved(pixels, "PNG")) == expected


def test_an_unsigned_32_bit_tiff_keeps_its_order_and_a_mask_is_white():
    signed = saved(np.array([[0, 2**32 // 5, 2**32 - 1]], np.uint32).view(np.int32), "TIFF")
    sample_format = struct.pack("<HHI", 339, 3, 1)
    assert grey(signed.replace(sample_format + b"\2\0", sample_format + b"\1\0")) == [0, 51, 255]
    assert grey(np.array([[True, False]])) == [255, 0]


def colour_png(level):
    """One pixel of 16-bit RGB, which Pillow cannot write."""
    header, pixel = struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0), b"\0" + struct.pack(">3H", *[level] * 3)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(pixel), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)


def test_a_picture_that_cannot_be_made_visible_is_refused():
    assert grey(colour_png(200 * 256)) == [200]
    for source, message in [
        (colour_png(200), "nearly black"),
        (saved(np.array([[0, np.nan]], np.float32), "TIFF"), "not finite"),
        (saved(np.array([[100_000]], np.int32), "TIFF"), "every pixel is 100000"),
        (np.array([[0, np.nan]]), "outside 0..1"),
    ]:
        with pytest.raises(RowError, match=message):
            grey(source)
