"""GRPO teaches SmolVLM-256M to name the shortest bar of a chart. Runs on a laptop's CPU.

The held-out rows are evaluated twice, the second time with their pictures shuffled among them: a gain that came
from the wording, and not from looking, would survive that.
"""

import argparse
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

import lightrft_like

COLOURS = ["red", "green", "blue", "yellow"]


def make_row(rng: random.Random) -> dict[str, Any]:
    picture, colours, heights = Image.new("RGB", (256, 256), "white"), rng.sample(COLOURS, 4), [40, 110, 160, 210]
    rng.shuffle(heights)
    for index, (colour, height) in enumerate(zip(colours, heights, strict=True)):
        left = 16 + 60 * index
        ImageDraw.Draw(picture).rectangle((left, 240 - height - rng.randint(0, 25), left + 44, 240), colour)
    question = "What colour is the shortest bar? Answer with one word."
    return {"prompt": question, "image": picture, "answer": colours[heights.index(40)], "pictures": "own"}


def correct(
    completions: list[str], answer: list[str], pictures: list[str], log_metric: Callable[..., None]
) -> list[float]:
    scores = lightrft_like.rewards.get("exact_match")(completions, answer)
    for kind, score in zip(pictures, scores, strict=True):
        log_metric(kind, score)
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output-dir", default="out/charts")
    config = lightrft_like.load_config(
        Path(__file__).with_name("grpo.yaml"), {"run.output_dir": parser.parse_args().output_dir}
    )
    rng = random.Random(0)
    held_out, rows = [make_row(rng) for _ in range(60)], [make_row(rng) for _ in range(400)]
    others = rng.sample(held_out, len(held_out))
    shuffled = [
        row | {"image": other["image"], "pictures": "shuffled"} for row, other in zip(held_out, others, strict=True)
    ]
    metrics = lightrft_like.train(config, [correct], rows, held_out + shuffled).metrics
    for kind in ("own", "shuffled"):
        before, after = (line[f"eval/logged/{kind}"] for line in (metrics[0], metrics[-1]))
        print(f"Held-out accuracy with {kind} pictures: {before:.0%} before, {after:.0%} after.")


if __name__ == "__main__":
    main()
