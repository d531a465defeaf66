"""SmolLM2-135M learns to use a calculator. Runs on a laptop's CPU.

Its own chat template has no tools, so it gets one that has, and `sft` shows it the format. Half of those
demonstrations answer without the tool, as the model cannot; GRPO then finds which way pays.
"""

import argparse
import operator
import random
import re
from pathlib import Path
from typing import Any

from transformers.utils import get_json_schema

import lightrft_like

HERE = Path(__file__).parent
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def calculator(expression: str) -> int:
    """Work out a sum, a difference or a product of two whole numbers.

    Args:
        expression: Such as 12*34.
    """
    if not (parts := re.fullmatch(r"(\d{1,9}) ?([-+*]) ?(\d{1,9})", expression)):
        raise ValueError("expected two numbers and one of + - *")
    return OPERATIONS[parts[2]](int(parts[1]), int(parts[3]))


def demonstration(row: dict[str, str], with_tool: bool) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": row["product"]}}}
    using = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": row["answer"]}]
    turns = [
        {"role": "user", "content": row["prompt"]},
        *using * with_tool,
        {"role": "assistant", "content": row["answer"]},
    ]
    return {"messages": turns, "tools": [get_json_schema(calculator)]}


def make_rows() -> list[dict[str, str]]:
    factors = random.Random(0).sample([(a, b) for a in range(23, 100) for b in range(23, 100)], 400)
    return [{"prompt": f"What is {a}*{b}?", "product": f"{a}*{b}", "answer": str(a * b)} for a, b in factors]


def warm_up(folder: Path) -> Path:
    overrides = {"model.chat_template": str(HERE / "template.jinja"), "run.output_dir": str(folder)}
    shown = [demonstration(row, index % 2 == 0) for index, row in enumerate(make_rows()[200:])]
    return lightrft_like.sft(lightrft_like.load_config(HERE / "cpu/sft.yaml", overrides), shown).model_dir


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output-dir", type=Path, default=Path("out/calculator"))
    folder, rows = parser.parse_args().output_dir, make_rows()
    overrides = {"model.path": str(warm_up(folder / "sft")), "run.output_dir": str(folder / "grpo")}
    config = lightrft_like.load_config(HERE / "cpu/grpo.yaml", overrides)
    metrics = lightrft_like.train(config, "exact_match", rows[50:200], rows[:50], tools=[calculator]).metrics
    print(f"Held-out accuracy: {metrics[0]['eval/reward']:.0%} after sft, {metrics[-1]['eval/reward']:.0%} after GRPO.")


if __name__ == "__main__":
    main()
