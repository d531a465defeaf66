"""Carrying out what the model does in a turn: calling its tools, or stepping its environment."""

import asyncio
import io
import json
import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from PIL import Image
from transformers.utils import get_json_schema

from lightrft_like.data.chat import ToolCall
from lightrft_like.data.chat.tool_calls import call_id
from lightrft_like.data.types import Media
from lightrft_like.errors import UserError, first_line
from lightrft_like.rewards.calling import Overdue, Worker


@dataclass(frozen=True)
class Observation:
    parts: list[str | Media]
    fields: dict[str, Any]  # of its message: the role, and what else a template or a reward may want


def _is_picture(value: Any) -> bool:
    return isinstance(value, Image.Image) or (
        isinstance(value, np.ndarray) and value.ndim == 3 and value.dtype == np.uint8
    )


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def parts_of(value: Any) -> list[str | Media]:
    """Text, a picture, a list of these, or anything else as JSON. Pictures are kept as PNG, to be small and fixed."""
    if _is_picture(value):
        (value if isinstance(value, Image.Image) else Image.fromarray(value)).save(
            file := io.BytesIO(), "PNG", compress_level=1
        )
        return [Media("image", file.getvalue())]
    if isinstance(value, dict) and any(map(_is_picture, value.values())):
        return [part for key, item in value.items() for part in (f"{key}: ", *parts_of(item), "\n")]
    if isinstance(value, list | tuple) and any(map(_is_picture, value)):
        return [part for item in value for part in parts_of(item)]
    text = value if isinstance(value, str) else json.dumps(value, default=_plain, ensure_ascii=False)
    return [text.encode(errors="replace").decode()]


class Tools:
    def __init__(self, functions: Sequence[Callable[..., Any]], seconds: float) -> None:
        self.seconds, self.descriptions = seconds, [_described(function) for function in functions]
        self.functions = {d["function"]["name"]: f for d, f in zip(self.descriptions, functions, strict=True)}
        if len(self.functions) < len(functions):
            raise UserError("rollout.tools: two tools have the same name")

    async def run(self, calls: Sequence[ToolCall]) -> list[Observation]:
        return await asyncio.gather(*map(self._run, calls, range(len(calls))))

    async def _run(self, call: ToolCall, index: int) -> Observation:
        name = call.name if call.name in self.functions else "unknown"
        identifier = call.id if call.id and call.id.isalnum() else call_id(index)
        fields: dict[str, Any] = {"role": "tool", "name": name, "tool_call_id": identifier}
        if not isinstance(call.arguments, dict):
            error = "the tool call is malformed"
        elif call.name not in self.functions:
            error = f"there is no tool '{call.name}'; there are {', '.join(self.functions)}"
        else:
            try:
                with closing(Worker()) as worker:
                    result = await worker.within(self.seconds, partial(self.functions[call.name], **call.arguments))
                return Observation(parts_of(result), fields)
            except Overdue:
                error = f"no result after {self.seconds:g} seconds"
            except Exception as failure:
                error = f"{type(failure).__name__}: {failure}"
        return Observation(parts_of(f"Error: {error}"), fields | {"error": True})


def _described(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return get_json_schema(function)
    except Exception as error:  # transformers has a class for each omission
        raise UserError(
            f"rollout.tools: each needs type hints and a docstring with Args: {first_line(error)}"
        ) from None


def outcome(result: Any) -> tuple[Any, float | None, bool, bool]:
    """From an environment's `step`, in our form or in Gymnasium's. The last says that it cut the episode short."""
    try:
        observation, reward, done, *rest = result
        reward = None if reward is None else float(reward)
    except (TypeError, ValueError):
        raise UserError(
            f"rollout.environment: `step` must return (observation, reward, done), not {result!r:.80}"
        ) from None
    if reward is not None and not math.isfinite(reward):
        raise UserError(f"rollout.environment: `step` gave the reward {reward}")
    return observation, reward, bool(done), len(rest) == 2 and bool(rest[0])
