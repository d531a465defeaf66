"""A small game as an environment: get through three rooms, each time taking the door that the monster is not at.

Runs on a laptop's CPU.
"""

import argparse
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightrft_like

ROOMS, DOORS = 3, ("left", "right")


class Maze:
    def reset(self, seed: int) -> str:
        self.random, self.room = random.Random(seed), 0
        return self.enter()

    def enter(self) -> str:
        self.monster = self.random.choice(DOORS)
        return f"A monster is on the {self.monster}. You run to the"

    def step(self, action: str) -> tuple[str, float, bool]:
        if action.strip() not in DOORS or action.strip() == self.monster:
            return "", 0.0, True
        self.room += 1
        return f".\n{self.enter()}", 1 / ROOMS, self.room == ROOMS


def escaped(environment_reward: list[float], log_metric: Callable[..., Any]) -> list[None]:
    for reward in environment_reward:
        log_metric("escaped", reward > 0.99)
    return [None] * len(environment_reward)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output-dir", default="out/maze")
    overrides = {"run.output_dir": parser.parse_args().output_dir}
    config = lightrft_like.load_config(Path(__file__).with_name("grpo.yaml"), overrides)
    rows = [{"prompt": "Each room has a left door and a right door."}] * 50  # the seed tells them apart
    metrics = lightrft_like.train(config, [escaped], rows, rows, environment=Maze).metrics
    before, after = (line["eval/logged/escaped"] for line in (metrics[0], metrics[-1]))
    print(f"Escaped from {before:.0%} of the mazes before, and from {after:.0%} after.")


if __name__ == "__main__":
    main()
