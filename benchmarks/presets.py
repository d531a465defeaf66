"""Run every preset on the demo task, and plot their rewards."""

import argparse
import runpy
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

import lightrft_like
from lightrft_like.config.algorithm import PRESETS
from lightrft_like.errors import Exhausted
from lightrft_like.runs.folder import read_records

DEMO = Path(__file__).parents[1] / "examples" / "demo"
# Two updates a step, so that the second is off-policy and the losses differ.
SETTINGS = {
    "rollout.prompts_per_step": 4,
    "optim.updates_per_step": 2,
    "run.max_steps": 12,
    "run.save_every": 0,
    "run.eval_every": 0,
}


def rewards_of(preset: str, rows: list[dict[str, str]]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        overrides = SETTINGS | {"algorithm": preset, "run.output_dir": folder}
        try:
            lightrft_like.train(lightrft_like.load_config(DEMO / "demo.yaml", overrides), data=rows)
        except Exhausted:  # dapo, once it gets everything right
            pass
        return [line["reward"] for line in read_records(Path(folder, "metrics.jsonl"))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    picture, rows = parser.parse_args().picture, runpy.run_path(str(DEMO / "demo.py"))["make_rows"]()
    curves = {preset: rewards_of(preset, rows[100:]) for preset in PRESETS}
    print(curves)
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    for axes, preset in zip(figure.subplots(3, 4, sharex=True, sharey=True).flat, curves, strict=True):
        for name, rewards in curves.items():
            style = {"color": "tab:blue", "zorder": 3} if name == preset else {"color": "0.87", "linewidth": 0.8}
            axes.plot(range(1, len(rewards) + 1), rewards, **style)
        axes.set(title=preset, ylim=(0, 1))
    figure.supxlabel("step")
    figure.supylabel("mean reward of the step's samples")
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main()
