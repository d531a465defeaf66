"""Whether each trainer improves a held-out figure when nothing is set but the model and the data."""

import argparse
import itertools
import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import lightrft_like

Row = dict[str, Any]
HELD_OUT_ROWS = 48
# Without a system message of our own, SmolLM2's template adds a long one to every row.
SYSTEM = {"role": "system", "content": "Be brief."}
NAMES = ["Ada", "Ben", "Cleo", "Dev", "Eva", "Finn", "Gus", "Hana", "Ivan", "Jo", "Kim", "Leo", "Mia", "Noor", "Omar"]
CITIES = ["Oslo", "Lima", "Rome", "Cairo", "Delhi", "Paris", "Tokyo", "Berlin", "Madrid", "Vienna", "Seoul", "Dublin"]
VERBS = ["lives in", "moved to", "works in"]
THINGS = ["film", "book", "meal", "hotel", "concert", "game", "trip", "lesson", "show", "phone", "album", "play"]
PRAISE = ["great", "lovely", "superb", "fun", "perfect", "charming", "brilliant", "a joy"]
BLAME = ["awful", "dull", "poor", "boring", "dreadful", "a mess", "weak", "a waste"]


def user(text: str) -> Row:
    return {"role": "user", "content": text}


def assistant(text: str) -> Row:
    return {"role": "assistant", "content": text}


def records() -> list[Row]:
    """Turn a sentence into a record."""
    draw = random.Random(0)
    return [
        {"messages": [SYSTEM, user(f"{name} {draw.choice(VERBS)} {city}."), assistant(f"name={name}; city={city}")]}
        for name, city in itertools.product(NAMES, CITIES)
    ]


def pairs() -> list[Row]:
    """The kind opinion is preferred."""
    draw = random.Random(0)
    return [
        {
            "prompt": [SYSTEM, user(f"How was {name}'s {thing}?")],
            "chosen": [assistant(f"It was {draw.choice(PRAISE)}.")],
            "rejected": [assistant(f"It was {draw.choice(BLAME)}.")],
        }
        for name, thing in itertools.product(NAMES, THINGS)
    ]


def reviews() -> list[Row]:
    """Label a review. Two worked examples make the model answer in a word, and then stop."""
    examples = [user("Good or bad? The soup was cold."), assistant("bad")]
    examples += [user("Good or bad? The park was nice."), assistant("good")]
    return [
        {"prompt": [SYSTEM, *examples, user(f"Good or bad? The {thing} was {opinion}.")], "answer": answer}
        for answer, opinions in (("good", PRAISE), ("bad", BLAME))
        for thing, opinion in itertools.product(THINGS, opinions)
    ]


def right_label(completions: list[Any], answer: list[str]) -> list[float]:
    texts = [completion[-1]["content"] for completion in completions]
    return [float(text.strip() == label) for text, label in zip(texts, answer, strict=True)]


@dataclass(frozen=True)
class Case:
    command: str
    rows: Callable[[], list[Row]]
    figures: tuple[str, ...]
    lora_rank: int = 0


CASES = {
    "train": Case("train", reviews, ("eval/reward",)),
    "sft": Case("sft", records, ("eval/loss",)),
    "sft-lora": Case("sft", records, ("eval/loss",), lora_rank=16),
    "dpo": Case("dpo", pairs, ("eval/loss", "eval/accuracy")),
    "reward": Case("reward", pairs, ("eval/loss", "eval/accuracy")),
}


def measure(name: str, model: str) -> None:
    case = CASES[name]
    rows = case.rows()
    random.Random(0).shuffle(rows)
    arguments = {"data": rows[HELD_OUT_ROWS:], "eval_data": rows[:HELD_OUT_ROWS]}
    if case.command == "train":
        arguments["rewards"] = [right_label]
    with tempfile.TemporaryDirectory() as folder:
        config = {"model": {"path": model, "lora_rank": case.lora_rank}, "run": {"output_dir": folder}}
        metrics = getattr(lightrft_like, case.command)(config, **arguments).metrics
    before, after = metrics[0], metrics[-1]
    for figure in case.figures:
        cells = [name, f"{after['learning_rate']:g}", after["step"], figure]
        print("|", *(f"{cell} |" for cell in cells), f"{before[figure]:.3f} | {after[figure]:.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    given = parser.parse_args()
    print("| Job | Rate | Steps | Held-out figure | Before | After |\n|---|---|---|---|---|---|")
    for name in given.cases:
        measure(name, given.model)


if __name__ == "__main__":
    main()
