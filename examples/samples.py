"""Write what a CPU variant's configuration names under out/samples/, unless it is there.

The data is made up, in the layout of the set that the variant for GPUs reads. Each function below is one folder.
"""

import argparse
import io
import json
import random
import re
import runpy
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any

import av
import datasets
import numpy as np
from PIL import Image, ImageDraw

Row = dict[str, Any]
PITCHES = {"low": 150, "middle": 600, "high": 2400}
RATE = 16_000


def example(script: str) -> dict[str, Any]:
    return runpy.run_path(str(Path(__file__).parent / script))


def write_splits(folder: Path, make_row: Callable[[], Row]) -> None:
    """As a set on the hub is stored."""
    for split, count in (("train", 64), ("test", 8)):
        datasets.Dataset.from_list([make_row() for _ in range(count)]).to_parquet(folder / f"{split}.parquet")


def saved(picture: Image.Image, folder: Path, name: str) -> str:
    picture.save(folder / f"{name}.png")
    return f"{name}.png"


def tone(pitch: str, rng: random.Random) -> bytes:
    phases = 2 * np.pi * PITCHES[pitch] * rng.uniform(0.8, 1.25) * np.arange(RATE // 2) / RATE
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((np.sin(phases) * 10_000).astype("<i2").tobytes())
    return buffer.getvalue()


def turns(*texts: str) -> list[Row]:
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def geo3k(folder: Path, rng: random.Random) -> None:
    def make_row() -> Row:
        picture, sides = Image.new("RGB", (128, 128), "white"), rng.randint(3, 6)
        ImageDraw.Draw(picture).regular_polygon((64, 64, 56), sides, rng.randrange(360), fill="black")
        return {"images": [picture], "problem": "<image>How many sides has this polygon?", "answer": str(sides)}

    write_splits(folder, make_row)


def avqa(folder: Path, rng: random.Random) -> None:
    with (folder / "train.jsonl").open("w") as file:
        for index in range(32):
            options, right = rng.sample(list(PITCHES), 3), rng.randrange(3)
            (folder / f"{index}.wav").write_bytes(tone(options[right], rng))
            row = {"question_text": "What pitch has the tone?", "multi_choice": options, "answer": right}
            print(json.dumps(row | {"audio_path": f"{index}.wav"}), file=file)


def audio_alpaca(folder: Path, rng: random.Random) -> None:
    def make_row() -> Row:
        right, wrong = rng.sample(list(PITCHES), 2)
        chosen, rejected = ({"bytes": tone(pitch, rng), "path": None} for pitch in (right, wrong))
        return {"prompt": f"A {right} tone", "chosen": chosen, "rejected": rejected}

    write_splits(folder, make_row)


def video_qa(folder: Path, rng: random.Random) -> None:
    pictures, rows = example("reward_models/pictures.py"), []
    for index, (colour, shape) in enumerate(rng.sample(pictures["THINGS"], 8)):
        with av.open(folder / f"{index}.mp4", "w") as file:
            stream = file.add_stream("mpeg4", rate=2, width=128, height=128)
            for _ in range(4):
                file.mux(stream.encode(av.VideoFrame.from_image(pictures["draw"](colour, shape, rng))))
            file.mux(stream.encode())
        messages = turns("<video>What jumps about?", f"A {colour} {shape} jumps about.")
        rows.append({"messages": messages, "videos": [f"{index}.mp4"]})
    (folder / "train.json").write_text(json.dumps(rows))


def picture_pairs(folder: Path, rng: random.Random, count: int) -> list[Row]:
    make_pair, rows = example("reward_models/pictures.py")["make_pair"], []
    for index, pair in enumerate(make_pair(rng) for _ in range(count)):
        right, wrong = (saved(pair[side], folder, f"{index}_{side}") for side in ("chosen_image", "rejected_image"))
        rows.append({"prompt": pair["prompt"], "path1": right, "path2": wrong})
    return rows


def hpdv3(folder: Path, rng: random.Random) -> None:
    rows = picture_pairs(folder, rng, 232)
    (folder / "train.json").write_text(json.dumps(rows[32:]))
    (folder / "test.json").write_text(json.dumps(rows[:32]))


def imagegen_cot(folder: Path, rng: random.Random) -> None:
    rows = []
    for pair in picture_pairs(folder, rng, 32):
        images = rng.sample([pair["path1"], pair["path2"]], 2)
        winner = f"Image {images.index(pair['path1']) + 1}"
        critique = f"{winner} shows the {pair['prompt']}. <answer>{winner} is better</answer>"
        conversation = [{"from": "human", "value": pair["prompt"]}, {"from": "gpt", "value": critique}]
        rows.append({"images": images, "conversations": conversation})
    (folder / "train_data.json").write_text(json.dumps(rows))


def dialogues(folder: Path, rng: random.Random) -> None:
    def make_row() -> Row:
        name = rng.choice(["Ann", "Ben", "Eva", "Max", "Sam", "Tom"])
        return {"messages": turns(f"I am {name}.", f"Ahoy, {name}!", "Who am I?", f"Ahoy! You are {name}.")}

    write_splits(folder, make_row)


def products(folder: Path, _: random.Random) -> None:
    write_splits(folder, iter(example("calculator/calculator.py")["make_rows"]()).__next__)


def calculator(folder: Path, _: random.Random) -> None:
    example("calculator/calculator.py")["warm_up"](folder)


def audio_model(folder: Path, _: random.Random) -> None:
    example("spoken_digits/spoken_digits.py")["assemble"](folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    datasets.disable_progress_bars()
    for name in re.findall(r"out/samples/(\w+)", parser.parse_args().config.read_text()):
        if not (folder := Path("out/samples", name)).exists():
            (partial := folder.with_suffix(".partial")).mkdir(parents=True, exist_ok=True)
            globals()[name](partial, random.Random(0))
            partial.rename(folder)


if __name__ == "__main__":
    main()
