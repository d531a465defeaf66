"""Teach SmolLM2-135M to finish a sentence about a short scene with the right word. Runs on a laptop's CPU."""

import argparse
import random
from pathlib import Path

import lightrft_like

COLOURS = ["red", "blue", "green", "yellow", "black", "white", "pink", "brown"]
NAMES = ["Ann", "Ben", "Eva", "Max", "Sam", "Tom"]
THINGS = ["cup", "hat", "car", "ball", "book", "door", "box", "pen", "bag", "kite"]


def make_rows() -> list[dict[str, str]]:
    """Distinct scenes, so that no held-out one is trained on. Each answer takes two hops: name -> thing -> colour."""
    rng = random.Random(0)
    rows: dict[str, str] = {}
    while len(rows) < 1100:
        things, colours, name = rng.sample(THINGS, 3), rng.sample(COLOURS, 3), rng.choice(NAMES)
        scene = " ".join(f"The {thing} is {colour}." for thing, colour in zip(things, colours, strict=True))
        owned = rng.randrange(3)
        rows[f"{scene} {name} owns the {things[owned]}. So the colour of {name}'s thing is"] = colours[owned]
    return [{"prompt": prompt, "answer": answer} for prompt, answer in rows.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output-dir", default="out/demo")
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--steps", type=int, default=30)
    given = parser.parse_args()
    overrides = {"run.output_dir": given.output_dir, "rollout.engine": given.engine, "run.max_steps": given.steps}
    config = lightrft_like.load_config(Path(__file__).with_name("demo.yaml"), overrides)
    rows = make_rows()
    result = lightrft_like.train(config, data=rows[100:], eval_data=rows[:100])
    before, after = result.metrics[0]["eval/reward"], result.metrics[-1]["eval/reward"]
    print(f"Held-out accuracy: {before:.0%} before, {after:.0%} after.")


if __name__ == "__main__":
    main()
