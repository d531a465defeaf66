"""Time each feature, small and large, through the CLI and the Python API; then each size at ten times its value."""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
import wave
from pathlib import Path
from typing import Any

import av
import numpy as np
import yaml
from workloads import chart

Tree = dict[str, Any]
WORDS = "the of and to in is that it was for on are as with his they at be this from".split()  # noqa: SIM905
FEATURES = "text", "audio", "video", "lora", "turns", "judge", "eval", "two ranks"
SIZES = {"prompts": 2, "group": 4, "prompt": 60, "response": 24, "steps": 2}
_HERE = Path(__file__).parent
_TORCHRUN = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]


class Corridor:
    def reset(self) -> str:
        return "Go on."

    def step(self, action: str) -> tuple[str, float, bool]:
        return "You walk on along the corridor, and come to one more door.", len(action) / 100, False


def write_rows(folder: Path, count: int, words: int, kind: str = "text") -> str:
    rng, rows = random.Random(0), []
    for index in range(count):
        rows.append({"prompt": " ".join(rng.choices(WORDS, k=words)), "answer": "1"})
        if kind == "audio":
            rows[-1]["audio"] = name = f"{index}.wav"
            with wave.open(str(folder / name), "wb") as clip:
                clip.setparams((1, 2, 16000, 0, "NONE", ""))
                clip.writeframes(rng.randbytes(2 * 2 * 16000))
        if kind == "video":
            rows[-1]["video"] = name = f"{index}.mp4"
            with av.open(folder / name, "w") as film:
                stream = film.add_stream("mpeg4", rate=8, width=512, height=512)
                for frame in [*(av.VideoFrame.from_ndarray(np.asarray(chart(rng))) for _ in range(8)), None]:
                    film.mux(stream.encode(frame))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(folder / "rows.jsonl")


def job(folder: Path, models: Path, feature: str, **changes: int) -> Tree:
    sizes, kind = SIZES | changes, feature if feature in ("audio", "video") else "text"
    rollout = {"prompts_per_step": sizes["prompts"], "group_size": sizes["group"], "max_new_tokens": sizes["response"]}
    tree: Tree = {
        "model": {"path": str(models / kind), "precision": "fp32"} | ({"lora_rank": 16} if feature == "lora" else {}),
        "data": {"train": write_rows(folder, sizes["prompts"] * sizes["steps"], sizes["prompt"], kind)},
        "rewards": [f"{Path(__file__).with_name('workloads.py')}:noise"],
        "algorithm": {"name": "grpo", "kl_coef": 0.04},
        "rollout": rollout,
        "optim": {"learning_rate": 1e-6},  # with LoRA too, so that the samples stay as long as they start
        "run": {"output_dir": str(folder / "out"), "max_steps": sizes["steps"]},
    }
    if feature == "turns":
        turns = sizes["prompts"] * 3 // 2
        rollout |= {"environment": f"{__file__}:Corridor", "max_turns": turns, "max_turn_tokens": 8}
        rollout |= {"prompts_per_step": 2, "max_new_tokens": 50 * turns}
    if feature == "judge":  # an untrained one gives no verdict, so the hash stands in for its score
        tree["rewards"].append({"name": "judge", "path": str(models / "text"), "mode": "rubric", "max_new_tokens": 16})
    if feature == "eval":
        rows = write_rows(folder, 16 * sizes["prompts"], sizes["prompt"])
        tree = {"model": tree["model"], "data": {"eval": rows}, "rollout": {"max_new_tokens": sizes["response"]}}
        tree["run"] = {"output_dir": str(folder / "out")}
    return tree


def by_command(tree: Tree, feature: str) -> tuple[float, float]:
    """Seconds, and the largest process's peak in GB."""
    path = Path(tree["run"]["output_dir"]).with_name("job.yaml")
    path.write_text(yaml.safe_dump(tree))
    launcher = _TORCHRUN * (feature == "two ranks")
    command = [sys.executable, *launcher, "-m", "lightrft_like", "eval" if feature == "eval" else "train", "--config"]
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen([*command, str(path)], stdout=log, stderr=log)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            log.seek(0)
            raise SystemExit(log.read())
    return time.perf_counter() - start, usage.ru_maxrss / 2**20


def by_call(tree: Tree, feature: str) -> float:
    if feature == "two ranks":  # each makes the call below, and the first to print is read
        code = f"import features; print('seconds', features.by_call({tree!r}, 'text'))"
        command = [sys.executable, *_TORCHRUN, "--no-python", sys.executable, "-c", code]
        return float(re.findall(r"seconds (\d+\.\d+)", subprocess.check_output(command, cwd=_HERE, text=True))[0])
    import lightrft_like.trainers.ppo  # a caller pays for the imports once

    start = time.perf_counter()
    (lightrft_like.evaluate if feature == "eval" else lightrft_like.train)(tree)
    return time.perf_counter() - start


def steps_of(tree: Tree) -> list[Tree]:
    path = Path(tree["run"]["output_dir"], "metrics.jsonl")
    return list(map(json.loads, path.read_bytes().splitlines())) if path.exists() else []


def time_features(root: Path, names: list[str]) -> None:
    """The commands go first, since a child's peak memory counts from that of this process."""
    cases = []
    for feature in names:
        for size, prompts in (("small", 2), ("large", 6 if feature == "video" else 10)):
            tree = job(Path(tempfile.mkdtemp(dir=root)), root, feature, prompts=prompts)
            cases.append((feature, size, tree, *by_command(tree, feature), steps_of(tree)))
            shutil.rmtree(tree["run"]["output_dir"])
    print("\n| Feature | Size | CLI: s | API: s | Last step: s, tokens/s | Peak GB |\n|" + "---|" * 6, flush=True)
    for feature, size, tree, seconds, peak, steps in cases:
        called = by_call(tree, feature)
        shutil.rmtree(tree["run"]["output_dir"], ignore_errors=True)
        step = "{step_seconds:.2f}, {tokens_per_second:.0f}".format(**steps[-1]) if steps else "-"
        print(f"| {feature} | {size} | {seconds:.1f} | {called:.1f} | {step} | {peak:.1f} |", flush=True)


def time_growth(root: Path) -> None:
    """The first step is left out, so `steps` compares 10 with 1."""
    from arithmetic import Sizes
    from ours import lengths_of
    from workloads import Workload

    print("\n| Ten times the | Arithmetic | Time | Peak GB |\n|---|---|---|---|", flush=True)
    sizes, first = Sizes(str(root / "text")), None
    for name in ("nothing", *SIZES):
        with tempfile.TemporaryDirectory() as folder:
            changes = {name: 11 if name == "steps" else 10 * SIZES[name]} if name in SIZES else {}
            tree = job(Path(folder), root, "text", **changes)
            peak, steps = by_command(tree, "text")[1], steps_of(tree)[1:]
            lengths = lengths_of(tree["run"]["output_dir"])[1:]
        work = sum(sizes.step(Workload("grpo", "", 0, kl_coef=0.04), own, 0) for own in lengths)
        seconds = sum(step["step_seconds"] for step in steps)
        first = first or (work, seconds)
        print(f"| {name} | {work / first[0]:.1f}x | {seconds / first[1]:.1f}x | {peak:.1f} |", flush=True)


def time_saving(models: list[str]) -> None:
    """Parts of two runs of one step each, the second of which resumes the first."""
    from unittest import mock

    import lightrft_like
    from lightrft_like.trainers.checkpointing import Checkpointing

    seconds: dict[str, list[float]] = {}

    def timed(name: str) -> Any:
        method = getattr(Checkpointing, name)

        def run(checkpointing: Checkpointing) -> None:
            start = time.perf_counter()
            method(checkpointing)
            seconds.setdefault(name, []).append(time.perf_counter() - start)

        return run

    print("\n| Model | Load: s | Load and resume: s | Save: s | Export: s |\n|" + "---|" * 5, flush=True)
    for model in models:
        seconds.clear()
        parts = {name: timed(name) for name in ("start", "save", "export")}
        with tempfile.TemporaryDirectory() as folder, mock.patch.multiple(Checkpointing, **parts):
            for steps in (1, 2):
                config = {"model": {"path": model}, "run": {"output_dir": folder, "max_steps": steps}}
                lightrft_like.sft(config | {"data": {"rows_per_step": 1}}, [{"text": "One two."}])
        cells = (*seconds["start"], seconds["save"][0], seconds["export"][0])
        print(f"| {Path(model).name} |", " | ".join(f"{own:.1f}" for own in cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*FEATURES, "growth", "saving"], help=f"{FEATURES}, growth, saving")
    parts = parser.parse_args().parts
    with tempfile.TemporaryDirectory() as name:
        # In a process of its own: a child's peak memory counts from this one's.
        script = f"import pathlib, short_models; short_models.save_all(pathlib.Path({name!r}))"
        subprocess.run([sys.executable, "-c", script], cwd=_HERE, check=True)
        if "growth" in parts:
            time_growth(Path(name))
        time_features(Path(name), [part for part in parts if part in FEATURES])
        if "saving" in parts:
            time_saving([f"{name}/text", "HuggingFaceTB/SmolLM2-135M-Instruct"])


if __name__ == "__main__":
    main()
