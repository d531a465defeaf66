"""Size, writing time and opening time of a 1,000-step run's report.

The run is made up, in the layout of a real one: 8 groups of 8 answers a step, of 200 to 600 tokens each, and a picture
in every prompt. Needs `chromium` on PATH.
"""

import io
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import yaml
from PIL import Image

from lightrft_like import load_config
from lightrft_like.distributed import World
from lightrft_like.runs.files import Attachment, trajectory_file
from lightrft_like.runs.folder import RunFolder
from lightrft_like.runs.report.page import Run, write_report
from lightrft_like.runs.trajectories import TrajectoryWriter

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import chromium

STEPS, DISTINCT = 1000, 41  # later steps' files are links to the first ones, which spares 1 GB of disk
METRICS = ("kl", "entropy", "reward_std", "reward/math", "reward/format", "completion_length", "logprob_gap", "loss",
           "grad_norm", "repetition", "reflection", "step_seconds", "sample_seconds", "update_seconds")  # fmt: skip
WORDS = np.array([f" {word}" for word in (__doc__ or "").split()])
random = np.random.default_rng(0)


def group(slot: int) -> list[dict]:
    Image.fromarray(random.integers(0, 256, (24, 32, 3), np.uint8)).resize((640, 480)).save(
        file := io.BytesIO(), "WEBP"
    )
    shared = {"row": slot, "group": slot, "prompt": "".join(random.choice(WORDS, 100)), "media": ["a.png"]}
    shared |= {"previews": [Attachment(file.getvalue(), "webp")], "rewards": {}, "finish_reason": "stop"}
    return [
        shared
        | {"completion": "".join(WORDS[ids]), "completion_ids": ids.tolist(), "tokens": WORDS[ids].tolist()}
        | {"entropy": random.exponential(0.5, len(ids)).round(4).tolist(), "logprobs": random.random(len(ids)).tolist()}
        | {"reward": (reward := random.random()), "advantages": [round(reward - 0.5, 4)] * len(ids)}
        for ids in (random.integers(len(WORDS), size=length) for length in random.integers(200, 600, 8))
    ]


def write_run(folder: RunFolder) -> None:
    config = load_config({"model": {"path": "made-up"}})
    (folder.path / "config.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json")))
    writer = TrajectoryWriter(folder.trajectories, config.run, World())
    for step in range(1, STEPS + 1):
        if step <= DISTINCT:
            writer.add(step, [line for slot in range(8) for line in group(slot)])
        else:
            original = trajectory_file(folder.trajectories, 1 + step % DISTINCT)
            trajectory_file(folder.trajectories, step).hardlink_to(original)
        record = {name: 1 + 0.1 * random.normal() for name in METRICS}
        with folder.metrics.open("a") as file:
            reward = 0.3 + 0.4 * step / STEPS + 0.05 * random.normal()
            print(json.dumps({"step": step, "reward": reward, **record}), file=file)


def seconds(action) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(folder: Path) -> None:
    path, run = folder / "report.html", Run(folder, "made-up")
    words = [sys.executable, "-m", "lightrft_like", "report", str(folder)]
    command = seconds(lambda: subprocess.run(words, check=True, stdout=subprocess.DEVNULL))
    write_report([run], path)
    rewrite = seconds(lambda: write_report([run], path))
    with chromium.launched() as browser:

        def open_page() -> None:
            page = browser.new_page()
            page.goto(path.as_uri())
            page.locator(".sample .answer span").first.wait_for()
            page.screenshot()  # it has been drawn
            page.close()

        opening = seconds(open_page)
    print("| MB | Opening, s | `lightrft-like report`, s | A rewrite during the run, s |\n|---|---|---|---|")
    print(f"| {path.stat().st_size / 1e6:.1f} | {opening:.2f} | {command:.2f} | {rewrite:.2f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        write_run(RunFolder(Path(name)))
        measure(Path(name))
