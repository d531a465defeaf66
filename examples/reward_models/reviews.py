"""Write the data of the two chains: openings of reviews, and pairs in which the kinder last word wins."""

import json
import random
import sys
from pathlib import Path

THINGS = ["film", "book", "meal", "hotel", "concert", "game", "show", "album", "story", "service", "room", "trip"]
OPENINGS = ["The {} was very", "I thought the {} was really", "Overall, the {} is quite", "That {} was so"]
KIND = "good great nice beautiful fun enjoyable impressive entertaining amazing wonderful exciting cool awesome"
OTHER = """bad boring poor disappointing awful terrible dull slow weak long short small different similar simple much a
the well strange dark hard difficult expensive busy quiet big large close low high , that far"""


def kind(completions: list[str]) -> list[float]:
    return [float(text.strip() in KIND.split()) for text in completions]


def main(folder: Path) -> None:
    rng = random.Random(0)
    prompts = [{"prompt": opening.format(thing)} for thing in THINGS for opening in OPENINGS]
    rng.shuffle(prompts)

    def pairs(own: list[dict[str, str]], count: int) -> list[dict[str, str]]:
        return [
            rng.choice(own) | {"chosen": f" {rng.choice(KIND.split())}", "rejected": f" {rng.choice(OTHER.split())}"}
            for _ in range(count)
        ]

    folder.mkdir(parents=True, exist_ok=True)
    files = {"prompts": prompts, "pairs": pairs(prompts[8:], 1000), "held_out_pairs": pairs(prompts[:8], 32)}
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
