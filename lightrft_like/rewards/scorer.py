"""Calling the reward functions on a batch of groups, and checking what they return."""

import asyncio
import copy
import inspect
import math
import threading
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from lightrft_like.config import MediaConfig
from lightrft_like.data.types import Example, Group, Rollout, RowError
from lightrft_like.distributed import World
from lightrft_like.errors import UserError
from lightrft_like.rewards.base import GroupReward
from lightrft_like.rewards.loading import BUILT_IN, Reward

_SUPPLIED = {"prompts", "completions", "completion_ids", "rendered_prompts", "trainer_state", "log_metric", "log_extra"}
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Scorer:
    def __init__(self, rewards: Sequence[Reward]) -> None:
        self.rewards = rewards
        self.columns: set[str] = set()
        self._parameters = {r.label: inspect.signature(r.function).parameters.values() for r in rewards}
        self._loop: asyncio.AbstractEventLoop | None = None
        # With one reward that is built in, a row without a reference could never be scored.
        self._needs_answer = all(r.function in BUILT_IN.values() and "answer" in self._required(r) for r in rewards)

    def load(self, world: World, media: MediaConfig, tokenizer: Any = None) -> None:
        """`tokenizer` is the policy's."""
        for reward in self.rewards:
            if isinstance(reward.function, GroupReward):
                reward.function.load(world, media, tokenizer)

    def close(self) -> None:
        for reward in self.rewards:
            if isinstance(reward.function, GroupReward):
                reward.function.close()

    def _required(self, reward: Reward) -> set[str]:
        return {p.name for p in self._parameters[reward.label] if p.kind in _NAMED and p.default is p.empty} - _SUPPLIED

    def check_row(self, example: Example) -> None:
        for reward in self.rewards:
            if isinstance(reward.function, GroupReward):
                reward.function.check_row(example)
        answer = example.columns.get("answer")
        if self._needs_answer and (answer is None or not str(answer).strip()):
            label = self.rewards[0].label
            raise RowError(f"the reward '{label}' needs an 'answer', and this row has none; see data.columns.answer")

    def check_columns(self, columns: Collection[str], role: str) -> None:
        self.columns |= set(columns)
        try:
            self.require_columns(columns, f"data.{role}")
        except RowError as error:
            raise UserError(f"rewards: {error}") from None

    def require_columns(self, columns: Collection[str], origin: str) -> None:
        for reward in self.rewards:
            for name in self._required(reward) - set(columns):
                raise RowError(f"'{reward.label}' takes '{name}', but {origin} has only {sorted(columns)}")

    def score(self, groups: Sequence[Group], step: int, last_step: int) -> dict[str, list[float]]:
        """Fill in each rollout's rewards. Returns the metrics that the functions logged."""
        pairs = [(group, rollout) for group in groups for rollout in group.rollouts]
        metrics: dict[str, list[float]] = defaultdict(list)
        if not pairs:
            return metrics

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for (_, rollout), value in zip(pairs, values, strict=True):
                rollout.extras[column] = value

        supplied = {
            "trainer_state": SimpleNamespace(global_step=max(0, step - 1), max_steps=last_step),
            "log_metric": lambda name, value: metrics[name].append(float(value)),
            "log_extra": log_extra,
        }
        results = [
            reward.function.score(groups, partial(_prefixed, metrics, reward.label))
            if isinstance(reward.function, GroupReward)
            else self._call(reward, self._arguments(pairs) | supplied)
            for reward in self.rewards
        ]
        for _, rollout in pairs:
            rollout.reward = None
        for reward, result in zip(self.rewards, self._awaited(results), strict=True):
            for (_, rollout), value in zip(pairs, _numbers(reward.label, result, len(pairs)), strict=True):
                rollout.rewards[reward.label] = value
                if value is not None:
                    rollout.reward = (rollout.reward or 0.0) + reward.config.weight * value
        return metrics

    def _arguments(self, pairs: list[tuple[Group, Rollout]]) -> dict[str, Any]:
        """Made anew for each function, so that one which edits its lists cannot change what is trained."""
        examples = [group.example for group, _ in pairs if group.example]
        return {
            **{name: [example.columns.get(name) for example in examples] for name in self.columns},
            "prompts": [copy.copy(example.prompt) for example in examples],
            "rendered_prompts": [group.prompt.text for group, _ in pairs],
            "completion_ids": [list(rollout.ids) for _, rollout in pairs],
            "completions": [
                rollout.text if isinstance(example.prompt, str) else [{"role": "assistant", "content": rollout.text}]
                for example, (_, rollout) in zip(examples, pairs, strict=True)
            ],
        }

    def _call(self, reward: Reward, arguments: dict[str, Any]) -> Any:
        parameters = self._parameters[reward.label]
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            arguments = {p.name: arguments[p.name] for p in parameters if p.name in arguments}
        return reward.function(**arguments)

    def _awaited(self, results: list[Any]) -> list[Any]:
        """Async rewards run together, on one lasting loop: their clients bind to it, and a notebook has its own."""
        if not any(map(inspect.isawaitable, results)):
            return results
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=self._loop.run_forever, name="async-rewards", daemon=True).start()

        async def gather() -> list[Any]:
            return await asyncio.gather(*(r if inspect.isawaitable(r) else asyncio.sleep(0, r) for r in results))

        return asyncio.run_coroutine_threadsafe(gather(), self._loop).result()


def _prefixed(metrics: dict[str, list[float]], label: str, name: str, value: float) -> None:
    metrics[f"{label}_{name}"].append(float(value))


def _numbers(label: str, result: Any, count: int) -> list[float | None]:
    """NaN counts as unscored, like None."""
    try:
        if isinstance(result, str | dict):
            raise TypeError
        values = [None if value is None else float(value) for value in result]
    except (TypeError, ValueError):
        raise UserError(f"rewards: '{label}' must return a number or None per completion, not {result!r:.80}") from None
    if len(values) != count:
        raise UserError(f"rewards: '{label}' returned {len(values)} values for {count} completions")
    if any(value is not None and math.isinf(value) for value in values):
        raise UserError(f"rewards: '{label}' returned an infinite value")
    return [None if value is None or math.isnan(value) else value for value in values]
