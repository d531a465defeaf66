"""A reward model for audio: given a digit, it learns to prefer the clip in which that digit is spoken.

The model and the data are those of ../spoken_digits.
"""

import argparse
import random
import runpy
from pathlib import Path
from typing import Any

import lightrft_like

digits = runpy.run_path(str(Path(__file__).parents[1] / "spoken_digits" / "spoken_digits.py"))


def make_pairs(clips: list[dict[str, Any]], laps: int) -> list[dict[str, Any]]:
    rng = random.Random(0)
    return [
        {
            "prompt": clip["answer"],
            "chosen_audio": clip["audio"],
            "rejected_audio": rng.choice([other for other in clips if other["answer"] != clip["answer"]])["audio"],
        }
        for clip in clips * laps
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, help="the data set's recordings/ folder")
    parser.add_argument("--output-dir", type=Path, default=Path("out/clips"))
    options = parser.parse_args()
    train, test = digits["read_rows"](options.recordings)
    digits["assemble"](options.output_dir / "joined")
    overrides = {"model.path": str(options.output_dir / "joined"), "run.output_dir": str(options.output_dir / "reward")}
    config = lightrft_like.load_config(Path(__file__).parent / "cpu/clips.yaml", overrides | {"run.max_steps": 150})
    metrics = lightrft_like.reward(config, make_pairs(train, 10), make_pairs(test, 1)).metrics
    print(f"Held-out accuracy: {metrics[-1]['eval/accuracy']:.1%}")


if __name__ == "__main__":
    main()
