"""A reward model for images: given a caption, SmolVLM-256M learns to prefer the picture that shows it."""

import argparse
import itertools
import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

import lightrft_like

THINGS = list(itertools.product(["red", "green", "blue", "yellow", "black"], ["circle", "square", "triangle"]))


def draw(colour: str, shape: str, rng: random.Random) -> Image.Image:
    picture, radius = Image.new("RGB", (128, 128), "white"), rng.randint(34, 50)
    circle = (*(rng.randint(radius, 128 - radius) for _ in "xy"), radius)
    ImageDraw.Draw(picture).regular_polygon(circle, {"circle": 60, "square": 4, "triangle": 3}[shape], fill=colour)
    return picture


def make_pair(rng: random.Random) -> dict[str, Any]:
    """The wrong picture differs in colour, in shape or in both."""
    right, wrong = rng.sample(THINGS, 2)
    return {"prompt": " ".join(right), "chosen_image": draw(*right, rng), "rejected_image": draw(*wrong, rng)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output-dir", default="out/pictures")
    overrides = {"run.output_dir": parser.parse_args().output_dir}
    rng = random.Random(0)
    held_out, pairs = ([make_pair(rng) for _ in range(count)] for count in (100, 400))
    config = lightrft_like.load_config(Path(__file__).parent / "cpu/pictures.yaml", overrides)
    print(f"Held-out accuracy: {lightrft_like.reward(config, pairs, held_out).metrics[-1]['eval/accuracy']:.0%}")


if __name__ == "__main__":
    main()
