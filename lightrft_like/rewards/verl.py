"""Reward functions that were written for verl, which scores one sample a call."""

import copy
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from lightrft_like.data.layouts.cells import parsed
from lightrft_like.data.types import Example, Rollout
from lightrft_like.errors import UserError
from lightrft_like.rewards.base import LogMetric
from lightrft_like.rewards.calling import call_with, gathered, required_parameters

_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")


def has_verl_signature(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters
    return "solution_str" in parameters and "completions" not in parameters


class VerlFunction:
    def __init__(self, function: Callable[..., Any], label: str) -> None:
        self.function = function
        self.label = label
        self._required = required_parameters(function)
        if unknown := sorted(self._required - set(_ARGUMENTS)):
            raise UserError(
                f"rewards: '{label}' takes '{unknown[0]}', but a function with verl's signature gets only "
                f"{', '.join(_ARGUMENTS)}; give it a default, or bind it with functools.partial"
            )

    def __call__(self, samples: Sequence[tuple[Example, Rollout]]) -> list[Any] | Awaitable[list[Any]]:
        """What the function returns for each sample. The calls of an async function run together."""
        results = [call_with(self.function, self._arguments(*sample)) for sample in samples]
        return gathered(results) if any(map(inspect.isawaitable, results)) else results

    def _arguments(self, example: Example, rollout: Rollout) -> dict[str, Any]:
        columns = example.columns
        reward_model = parsed(columns.get("reward_model"))
        in_verl_layout = isinstance(reward_model, Mapping) and "ground_truth" in reward_model
        ground_truth = reward_model["ground_truth"] if in_verl_layout else columns.get("answer")
        # Copies, because a group's samples share their row, and many functions write into `extra_info`.
        extra_info = copy.deepcopy(parsed(columns.get("extra_info")) or {})
        response = rollout.text
        if rollout.turns:  # verl shows a whole episode, and counts the prompt as a turn
            response = "\n".join(turn["content"] for turn in rollout.turns)
            if isinstance(extra_info, dict):
                extra_info["num_turns"] = 1 + len(rollout.turns)
        arguments = {"solution_str": response, "ground_truth": copy.deepcopy(ground_truth), "extra_info": extra_info}
        # The signature is prescribed, so it does not tell that a column is needed. A missing one is None.
        if columns.get("data_source") is not None or "data_source" in self._required:
            arguments["data_source"] = columns.get("data_source")
        return arguments

    def scores(self, results: Sequence[Any], rollouts: Sequence[Rollout], log_metric: LogMetric) -> list[Any]:
        """Of a dict, `score` is the reward. Its other numbers are logged, and kept in the sample with its strings."""
        scores = []
        for result, rollout in zip(results, rollouts, strict=True):
            if not isinstance(result, Mapping):
                scores.append(result)
                continue
            if "score" not in result:
                raise UserError(f"rewards: '{self.label}' returned a dict without 'score': {result!r:.80}")
            scores.append(result["score"])
            for key, value in result.items():
                if getattr(value, "ndim", None) == 0:  # a scalar of NumPy or torch
                    value = value.item()
                if key != "score" and isinstance(value, int | float | str):
                    rollout.extras[str(key)] = value
                    if not isinstance(value, str):
                        log_metric(str(key), value)
        return scores
