"""The workloads on which both sides are timed. Each step is one AdamW update, and sampling is at temperature 1."""

import json
import random
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

LEARNING_RATE = 1e-6
Row = dict[str, Any]
TUTOR = (
    "You are a careful maths tutor. Read the problem, list the quantities that it gives, and work towards the result "
    "one step at a time, checking each step before you go on. Put your working between <think> and </think>. After "
    "that, state the result in one sentence and write the final number, without units, inside \\boxed{}."
)


@dataclass(frozen=True)
class Workload:
    trainer: str  # grpo, ppo, sft, dpo or reward
    data: str  # math, fewshot, essay, vision or chat
    prompts: int  # rows per step
    new_tokens: int = 0
    kl_coef: float = 0.0
    group: int = 8
    micro_batch: int = 4  # TRL's fastest
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    processor_kwargs: dict[str, Any] | None = None
    lora_rank: int = 0
    steps: int = 2  # the first is not timed

    @property
    def online(self) -> bool:
        return self.trainer in ("grpo", "ppo")


_SMOLVLM = {"model": "HuggingFaceTB/SmolVLM-256M-Instruct", "processor_kwargs": {"do_image_splitting": False}}
WORKLOADS = {
    "math": Workload("grpo", "math", 4, 128, 0.04),
    "fewshot": Workload("grpo", "fewshot", 2, 64, 0.04),
    "essay": Workload("grpo", "essay", 2, 256),
    "vision": Workload("grpo", "vision", 2, 32, 0.04, **_SMOLVLM),
    "ppo": Workload("ppo", "math", 1, 64, 0.05),
    "sft": Workload("sft", "chat", 8, micro_batch=1, steps=4),
    "dpo": Workload("dpo", "chat", 8, micro_batch=1, steps=4),
    "reward": Workload("reward", "chat", 8, micro_batch=1, steps=4),
}


def noise(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A hash, so that every sample has an advantage and none can be skipped."""
    return [zlib.crc32(f"{index}{ids}".encode()) / 2**32 for index, ids in enumerate(completion_ids)]


def make_rows(work: Workload, gsm8k: str, pairs: str | None = None, seed: int = 0) -> list[Row]:
    """Those of all steps. `pairs` is a JSONL file with the strings prompt, chosen and rejected."""
    rng, count = random.Random(seed), work.steps * work.prompts
    if work.data == "vision":
        question = "Describe this chart in detail, and say which bar is the tallest."
        return [{"prompt": [_turn("user", question)], "image": chart(rng)} for _ in range(count)]
    if work.data == "chat":
        if pairs is None:
            raise SystemExit(f"{work.trainer}: give --pairs, a JSONL file with prompt, chosen and rejected")
        sides = {"completion": "chosen"} if work.trainer == "sft" else {"chosen": "chosen", "rejected": "rejected"}
        whole = [row for row in _lines(pairs) if str(row["chosen"]).strip() and str(row["rejected"]).strip()]
        return [
            {"prompt": [_turn("user", row["prompt"])]}
            | {k: [_turn("assistant", str(row[v]))] for k, v in sides.items()}
            for row in rng.sample(whole, count)
        ]
    if Path(gsm8k).is_file():
        problems = _lines(gsm8k)
    else:
        import datasets

        problems = datasets.load_dataset(gsm8k, "main", split="train").to_list()
    rows = []
    for _ in range(count):
        asked, *solved = rng.sample(problems, 5)
        shots = [_turn(role, p[key]) for p in solved for role, key in (("user", "question"), ("assistant", "answer"))]
        prompts = {
            "math": [_turn("system", TUTOR), _turn("user", asked["question"])],
            "fewshot": [_turn("system", TUTOR), *shots, _turn("user", asked["question"])],
            "essay": [_turn("user", "Write a long story about: " + asked["question"][:60])],
        }
        rows.append({"prompt": prompts[work.data]})
    return rows


def _lines(path: str) -> list[Row]:
    return list(map(json.loads, Path(path).read_text(encoding="utf-8").splitlines()))


def _turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def chart(rng: random.Random) -> Image.Image:
    picture = Image.new("RGB", (512, 512), "white")
    for left, colour in zip(range(40, 500, 115), ("red", "green", "blue", "orange"), strict=True):
        ImageDraw.Draw(picture).rectangle((left, rng.randint(40, 440), left + 85, 480), colour)
    return picture
