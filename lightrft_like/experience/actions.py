"""Carrying out what the model does in a turn: calling its tools, or stepping its environment."""

import asyncio
import io
import json
import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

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
    """A message that answers the model's turn."""

    parts: list[str | Media]
    fields: dict[str, Any]  # of its message: the role, and what else a template or a reward may want


def _is_picture(value: Any) -> bool:
    return isinstance(value, Image.Image) or (
        isinstance(value, np.ndarray) and value.ndim == 3 and value.dtype == np.uint8
    )


def _json_fallback(value: Any) -> Any:
    """Arrays and tensors become lists, and any other object its text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def parts_of(value: Any) -> list[str | Media]:
    """What a tool or an environment returned, as text and pictures. Any other value is written as JSON."""
    if _is_picture(value):
        # A PNG is small, and stays as it is if the environment goes on drawing on the same array.
        picture = value if isinstance(value, Image.Image) else Image.fromarray(value)
        png = io.BytesIO()
        picture.save(png, "PNG", compress_level=1)
        return [Media("image", png.getvalue())]
    if isinstance(value, dict) and any(map(_is_picture, value.values())):
        return [part for key, item in value.items() for part in (f"{key}: ", *parts_of(item), "\n")]
    if isinstance(value, list | tuple) and any(map(_is_picture, value)):
        return [part for item in value for part in parts_of(item)]
    text = value if isinstance(value, str) else json.dumps(value, default=_json_fallback, ensure_ascii=False)
    return [text.encode(errors="replace").decode()]  # a tokenizer cannot take a lone surrogate


class Tools:
    """The functions that the model may call."""

    def __init__(self, functions: Sequence[Callable[..., Any]], timeout_seconds: float) -> None:
        self.timeout_seconds = timeout_seconds
        self.descriptions = [_json_schema(function) for function in functions]
        names = [description["function"]["name"] for description in self.descriptions]
        self.functions = dict(zip(names, functions, strict=True))
        if len(self.functions) < len(functions):
            raise UserError("rollout.tools: two tools have the same name")

    async def run(self, calls: Sequence[ToolCall]) -> list[Observation]:
        """The calls of one turn run concurrently. A failure goes back to the model as an observation."""
        return await asyncio.gather(*(self._run(call, index) for index, call in enumerate(calls)))

    async def _run(self, call: ToolCall, index: int) -> Observation:
        # The model wrote the name and the id. They enter the chat template only if they cannot hold control tokens.
        name = call.name if call.name in self.functions else "unknown"
        identifier = call.id if call.id and call.id.isalnum() else call_id(index)
        fields: dict[str, Any] = {"role": "tool", "name": name, "tool_call_id": identifier}
        if not isinstance(call.arguments, dict):
            error = "the tool call is malformed"
        elif call.name not in self.functions:
            error = f"there is no tool '{call.name}'; there are {', '.join(self.functions)}"
        else:
            try:
                function = partial(self.functions[call.name], **call.arguments)
                with closing(Worker()) as worker:
                    result = await worker.within(self.timeout_seconds, function)
                return Observation(parts_of(result), fields)
            except Overdue:
                error = f"no result after {self.timeout_seconds:g} seconds"
            except Exception as failure:
                error = f"{type(failure).__name__}: {failure}"
        return Observation(parts_of(f"Error: {error}"), fields | {"error": True})


def _json_schema(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return get_json_schema(function)
    except Exception as error:  # transformers raises another class for each thing that is missing
        raise UserError(
            f"rollout.tools: each needs type hints and a docstring with Args: {first_line(error)}"
        ) from None


class StepResult(NamedTuple):
    observation: Any
    reward: float | None
    done: bool
    truncated: bool  # the environment has cut the episode short


def step_result(result: Any) -> StepResult:
    """Read what `step` returned: (observation, reward, done), or Gymnasium's five values."""
    try:
        observation, reward, done, *rest = result
        reward = None if reward is None else float(reward)
    except (TypeError, ValueError):
        raise UserError(
            f"rollout.environment: `step` must return (observation, reward, done), not {result!r:.80}"
        ) from None
    if reward is not None and not math.isfinite(reward):
        raise UserError(f"rollout.environment: `step` gave the reward {reward}")
    is_gymnasium = len(rest) == 2  # (truncated, info)
    return StepResult(observation, reward, bool(done), is_gymnasium and bool(rest[0]))
