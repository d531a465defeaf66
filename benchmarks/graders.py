"""Checks the built-in graders on real files: keys against themselves, and agreement with stored verdicts.

    python benchmarks/graders.py gsm8k/test.jsonl mmau-test-mini.json qwen_math_cot.jsonl

A file is JSONL, JSON or Parquet. If its rows have `response`, `gt` and `score`, as Qwen2.5-Math's outputs do, the
`math` reward's agreement with those scores is counted too.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import pyarrow.parquet

from lightrft_like.answers import final_answer
from lightrft_like.rewards import get, grading

GRADER_NAMES = {"choice": "choice", "math": "math", "text": "exact_match"}
FORMS = ("<answer>{}</answer>", "<think>Let me see.</think>So it is $\\boxed{{{}}}$.", "{}")


def read_rows(path: Path) -> list[dict[str, Any]]:
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    if path.suffix == ".json":
        return json.loads(path.read_text())
    return [json.loads(line) for line in path.read_text().split("\n") if line]


def key_of(row: dict[str, Any]) -> Any:
    if "reward_model" in row:
        return row["reward_model"]["ground_truth"]
    return next(row[name] for name in ("gt", "final_answer", "answer") if name in row)


def failing_rows(name: str, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Those that the grader refuses, or whose key does not earn 1 in each form of response."""
    grader = get(name)
    keys = [key_of(row) for row in rows]
    choices = [row.get("choices") or row.get("options") for row in rows]
    failing = set(grading.keys_failing_themselves(grader, keys, choices, rows))
    failing |= {i for i, row in enumerate(rows) if grading.key_problem(grader, keys[i], choices[i], row)}
    columns = {column: [row.get(column) for row in rows] for column in rows[0] if column not in ("answer", "choices")}
    for form in FORMS:
        responses = [form.format(final_answer(str(key))) for key in keys]
        scores = grader(responses, answer=keys, choices=choices, **columns)
        failing |= {index for index, score in enumerate(scores) if score != 1}
    return [rows[index] for index in sorted(failing)]


def report(path: Path) -> None:
    rows = read_rows(path)
    by_grader = {"accuracy": rows}
    for row in rows:
        kind = grading.kind_of(key_of(row), row.get("choices") or row.get("options"))
        by_grader.setdefault(GRADER_NAMES[kind], []).append(row)
    print(path)
    for name, own in by_grader.items():
        failing = failing_rows(name, own)
        print(f"  {name}: {len(own) - len(failing)} of {len(own)} keys match themselves")
        for row in failing[:5]:
            print(f"    fails: {key_of(row)!r:.100}")
    if {"response", "gt", "score"} <= rows[0].keys():
        scores = get("math")([row["response"] for row in rows], [row["gt"] for row in rows])
        differing = [row for row, score in zip(rows, scores, strict=True) if score != row["score"]]
        print(f"  math: agrees with {len(rows) - len(differing)} of {len(rows)} stored verdicts")
        for row in differing[:5]:
            print(f"    stored as {row['score']}: key {row['gt']!r}, response ending in {row['response'][-50:]!r}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    for file in parser.parse_args().files:
        report(file)
