"""Data and rewards as one writes them for TRL. Both scripts in this folder import them unchanged."""

import re

from datasets import Dataset

SYSTEM = {"role": "system", "content": "Answer with the number alone."}


def to_chat(row):
    question = {"role": "user", "content": f"What is {row['a']} + {row['b']}?"}
    return {"prompt": [SYSTEM, question], "solution": str(row["a"] + row["b"])}


sums = [{"a": a, "b": b} for a in range(2, 10) for b in range(2, 10)]
dataset = Dataset.from_list(sums).map(to_chat)


def correctness(completions, solution, **kwargs):
    numbers = [re.findall(r"\d+", completion[0]["content"]) for completion in completions]
    return [float(found[-1:] == [s]) for found, s in zip(numbers, solution, strict=True)]


def brevity(completions, **kwargs):
    return [-len(completion[0]["content"]) / 100 for completion in completions]
