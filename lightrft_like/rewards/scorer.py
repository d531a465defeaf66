"""Calling the reward functions on a batch of groups, and checking what they return."""

import copy
import inspect
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from lightrft_like.config import MediaConfig
from lightrft_like.data.types import Example, Group, Rollout, RowError
from lightrft_like.distributed import World
from lightrft_like.errors import UserError
from lightrft_like.rewards.base import GroupReward, reply_of
from lightrft_like.rewards.calling import awaited, call_with, watched_call
from lightrft_like.rewards.grading import key_problem
from lightrft_like.rewards.loading import BUILT_IN, Reward

_SUPPLIED = {
    "prompts",
    "completions",
    "completion_ids",
    "rendered_prompts",
    "trainer_state",
    "log_metric",
    "log_extra",
    "turns",
}
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Scorer:
    def __init__(self, rewards: Sequence[Reward], with_environment: bool = False) -> None:
        self.rewards, self.with_environment = rewards, with_environment
        self.columns: set[str] = set()
        self._parameters = {r.label: inspect.signature(r.function).parameters.values() for r in rewards}
        # With one reward that is built in, a row without a reference could never be scored.
        self._needs_answer = not with_environment and all(
            r.function in BUILT_IN.values() and "answer" in self._required(r) for r in rewards
        )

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
        named = {p.name for p in self._parameters[reward.label] if p.kind in _NAMED and p.default is p.empty}
        return named - _SUPPLIED - ({"environment_reward"} if self.with_environment else set())

    def check_row(self, example: Example) -> None:
        for reward in self.rewards:
            if isinstance(reward.function, GroupReward):
                reward.function.check_row(example)
        answer = example.columns.get("answer")
        for reward in self.rewards:
            if problem := key_problem(reward.function, answer, example.columns.get("choices"), example.columns):
                raise RowError(problem)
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
        results = []
        for reward in self.rewards:
            if isinstance(reward.function, GroupReward):
                call = partial(reward.function.score, groups, partial(_prefixed, metrics, reward.label))
            else:
                call = partial(call_with, reward.function, self._arguments(pairs) | supplied)
            results.append(watched_call(f"the reward '{reward.label}'", call))
        for _, rollout in pairs:
            rollout.reward = rollout.environment_reward
            if self.with_environment:
                rollout.rewards["environment"] = rollout.environment_reward
        for reward, result in zip(self.rewards, awaited(results), strict=True):
            for (_, rollout), value in zip(pairs, _listed(reward.label, result, len(pairs)), strict=True):
                _add(rollout, reward, value)
        # From a function, None means "does not apply". From a model it is a failure, and the rest of the sum would
        # count that as 0, which may be the best score in the group.
        models = [r for r in self.rewards if isinstance(r.function, GroupReward) and r.config.weight]
        for group, rollout in pairs:
            asked = [r for r in models if len(group.rollouts) > 1 or not r.config.is_pairwise]
            if rollout.finish_reason == "timeout" or any(rollout.rewards[r.label] is None for r in asked):
                rollout.reward = None
        return metrics

    def _arguments(self, pairs: list[tuple[Group, Rollout]]) -> dict[str, Any]:
        """Made anew for each function, so that one which edits its lists cannot change what is trained."""
        examples = [group.example for group, _ in pairs if group.example]
        return {
            **{name: [example.columns.get(name) for example in examples] for name in self.columns},
            "prompts": [copy.copy(example.prompt) for example in examples],
            "rendered_prompts": [group.prompt.text for group, _ in pairs],
            "turns": [copy.deepcopy(reply_of(rollout)) for _, rollout in pairs],
            **({"environment_reward": [r.environment_reward for _, r in pairs]} if self.with_environment else {}),
            "completion_ids": [list(rollout.ids) for _, rollout in pairs],
            "completions": [
                rollout.text if isinstance(example.prompt, str) else copy.deepcopy(reply_of(rollout))
                for example, (_, rollout) in zip(examples, pairs, strict=True)
            ],
        }


def _prefixed(metrics: dict[str, list[float]], label: str, name: str, value: float) -> None:
    metrics[f"{label}_{name}"].append(float(value))


def _listed(label: str, result: Any, count: int) -> list[Any]:
    if isinstance(result, str | dict) or not isinstance(result, Iterable) or getattr(result, "ndim", 1) == 0:
        raise UserError(f"rewards: '{label}' must return a number or None per completion, not {result!r:.80}")
    if len(values := list(result)) != count:
        raise UserError(f"rewards: '{label}' returned {len(values)} values for {count} completions")
    return values


def _add(rollout: Rollout, reward: Reward, value: Any) -> None:
    """A value is a number, or a number for each token. NaN counts as unscored, like None."""
    label, weight = reward.label, reward.config.weight
    try:
        numbers = torch.as_tensor(math.nan if value is None else value, dtype=torch.float64).detach().cpu()
    except (TypeError, ValueError, RuntimeError):
        raise UserError(f"rewards: '{label}' must return a number or None per completion, not {value!r:.80}") from None
    if numbers.isinf().any():
        raise UserError(f"rewards: '{label}' returned an infinite value")
    if numbers.numel() != 1 and numbers.shape != (len(rollout.ids),):
        raise UserError(f"rewards: '{label}' returned {numbers.numel()} numbers for {len(rollout.ids)} completion_ids")
    total = numbers.sum().item()
    rollout.rewards[label] = None if math.isnan(total) else total
    if math.isnan(total):
        return
    rollout.reward = (rollout.reward or 0.0) + weight * total
    if numbers.numel() > 1 and rollout.trained:  # what an observation earns goes to the token that led to it
        earned = torch.zeros(rollout.trained).index_add_(0, rollout.mask.cumsum(0) - 1, weight * numbers.float())
        rollout.arrays["token_rewards"] = rollout.arrays.get("token_rewards", 0) + earned
