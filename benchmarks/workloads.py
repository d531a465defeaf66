"""The GRPO workloads. All use groups of 8, one AdamW update of all weights per rollout, and temperature 1."""

import json
import random
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

GROUP_SIZE, LEARNING_RATE = 8, 1e-6
TUTOR = (
    "You are a careful maths tutor. Read the problem, list the quantities that it gives, and work towards the result "
    "one step at a time, checking each step before you go on. Put your working between <think> and </think>. After "
    "that, state the result in one sentence and write the final number, without units, inside \\boxed{}."
)


@dataclass(frozen=True)
class Workload:
    prompts: int
    new_tokens: int
    kl_coef: float
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    processor_kwargs: dict[str, Any] | None = None


WORKLOADS = {
    "math": Workload(4, 128, 0.04),
    "fewshot": Workload(2, 64, 0.04),
    "essay": Workload(2, 256, 0.0),
    "vision": Workload(2, 32, 0.04, "HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False}),
}


def noise(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A hash, so that every sample has an advantage and none can be skipped."""
    return [zlib.crc32(f"{index}{ids}".encode()) / 2**32 for index, ids in enumerate(completion_ids)]


def make_rows(name: str, count: int, gsm8k: str, seed: int) -> list[dict[str, Any]]:
    rng = random.Random(seed)
    if name == "vision":
        question = "Describe this chart in detail, and say which bar is the tallest."
        return [{"prompt": [_turn("user", question)], "image": _chart(rng)} for _ in range(count)]
    if Path(gsm8k).is_file():
        problems = list(map(json.loads, Path(gsm8k).read_text(encoding="utf-8").splitlines()))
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
        rows.append({"prompt": prompts[name]})
    return rows


def _turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _chart(rng: random.Random) -> Image.Image:
    picture = Image.new("RGB", (512, 512), "white")
    for left, colour in zip(range(40, 500, 115), ("red", "green", "blue", "orange"), strict=True):
        ImageDraw.Draw(picture).rectangle((left, rng.randint(40, 440), left + 85, 480), colour)
    return picture
