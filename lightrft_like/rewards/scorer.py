"""Calling the reward functions on a batch of groups, and checking what they return."""

import copy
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
from lightrft_like.rewards.base import GroupReward, LogMetric, reply_of
from lightrft_like.rewards.calling import awaited, call_with, required_parameters, watched_call
from lightrft_like.rewards.grading import key_problem
from lightrft_like.rewards.loading import BUILT_IN, Reward
from lightrft_like.rewards.verl import VerlFunction, has_verl_signature

# The keyword arguments that a function can have whatever the data's columns are.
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


class Scorer:
    """A reward is a function in TRL's convention, a function in verl's, or a `GroupReward` such as a model."""

    def __init__(self, rewards: Sequence[Reward], with_environment: bool = False) -> None:
        self.rewards = rewards
        self.with_environment = with_environment
        self.columns: set[str] = set()  # the names that functions in TRL's convention are given
        self.group_rewards = [reward.function for reward in rewards if isinstance(reward.function, GroupReward)]
        self._verl = {r.label: VerlFunction(r.function, r.label) for r in rewards if has_verl_signature(r.function)}
        supplied = _SUPPLIED | {"environment_reward"} if with_environment else _SUPPLIED
        self._required_columns = {
            reward.label: required_parameters(reward.function) - supplied
            for reward in rewards
            if reward.label not in self._verl
        }
        # If all rewards are built-in graders, a row without an answer could never be scored.
        self._needs_answer = not with_environment and all(
            reward.function in BUILT_IN.values() and "answer" in self._required_columns[reward.label]
            for reward in rewards
        )

    def load(self, world: World, media: MediaConfig, tokenizer: Any = None) -> None:
        """`tokenizer` is the policy's."""
        for reward in self.group_rewards:
            reward.load(world, media, tokenizer)

    def close(self) -> None:
        for reward in self.group_rewards:
            reward.close()

    def check_row(self, example: Example) -> None:
        """Raise RowError if the rewards could never score this row."""
        for group_reward in self.group_rewards:
            group_reward.check_row(example)
        answer = example.columns.get("answer")
        for reward in self.rewards:
            if problem := key_problem(reward.function, answer, example.columns.get("choices"), example.columns):
                raise RowError(problem)
        if self._needs_answer and (answer is None or not str(answer).strip()):
            label = self.rewards[0].label
            raise RowError(f"the reward '{label}' needs an 'answer', and this row has none; see data.columns.answer")

    def check_columns(self, columns: Collection[str], role: str) -> None:
        """Take note of a data set's columns, and raise UserError if a function needs another."""
        self.columns |= set(columns)
        try:
            self.require_columns(columns, f"data.{role}")
        except RowError as error:
            raise UserError(f"rewards: {error}") from None

    def require_columns(self, columns: Collection[str], origin: str) -> None:
        for label, required in self._required_columns.items():
            if missing := required - set(columns):
                raise RowError(f"'{label}' takes '{min(missing)}', but {origin} has only {sorted(columns)}")

    def score(self, groups: Sequence[Group], step: int, last_step: int) -> dict[str, list[float]]:
        """Fill in each rollout's rewards. Returns the metrics that the functions logged."""
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        logged: dict[str, list[float]] = defaultdict(list)
        if not rollouts:
            return logged

        def log_metric(name: str, value: float) -> None:
            logged[name].append(float(value))

        trainer_state = SimpleNamespace(global_step=max(0, step - 1), max_steps=last_step)
        # All functions are called before any is awaited, so that the async ones run together.
        results = [
            watched_call(f"the reward '{reward.label}'", partial(self._call, reward, groups, log_metric, trainer_state))
            for reward in self.rewards
        ]
        for rollout in rollouts:
            rollout.reward = rollout.environment_reward
            if self.with_environment:
                rollout.rewards["environment"] = rollout.environment_reward
        for reward, result in zip(self.rewards, awaited(results), strict=True):
            if reward.label in self._verl:
                result = self._verl[reward.label].scores(result, rollouts, log_metric)
            for rollout, value in zip(rollouts, _as_list(reward.label, result, len(rollouts)), strict=True):
                _add_reward(rollout, reward, value)
        self._unscore_failures(groups)
        return logged

    def _call(self, reward: Reward, groups: Sequence[Group], log_metric: LogMetric, trainer_state: Any) -> Any:
        """The reward's result for the whole batch, or an awaitable of it."""
        if isinstance(reward.function, GroupReward):
            return reward.function.score(groups, lambda name, value: log_metric(f"{reward.label}_{name}", value))
        samples = [(group.example, rollout) for group in groups if group.example for rollout in group.rollouts]
        if reward.label in self._verl:
            return self._verl[reward.label](samples)

        def log_extra(name: str, values: Sequence[Any]) -> None:
            for (_, rollout), value in zip(samples, values, strict=True):
                rollout.extras[name] = value

        # The lists are made anew for each function, so that one which edits them cannot change what is trained.
        arguments: dict[str, Any] = {
            **{name: [example.columns.get(name) for example, _ in samples] for name in self.columns},
            "prompts": [copy.copy(example.prompt) for example, _ in samples],
            "rendered_prompts": [group.prompt.text for group in groups for _ in group.rollouts],
            "completions": [_completion(example, rollout) for example, rollout in samples],
            "completion_ids": [list(rollout.ids) for _, rollout in samples],
            "turns": [copy.deepcopy(reply_of(rollout)) for _, rollout in samples],
            "trainer_state": trainer_state,
            "log_metric": log_metric,
            "log_extra": log_extra,
        }
        if self.with_environment:
            arguments["environment_reward"] = [rollout.environment_reward for _, rollout in samples]
        return call_with(reward.function, arguments)

    def _unscore_failures(self, groups: Sequence[Group]) -> None:
        """From a function, None means "does not apply". From a model it is a failure.

        The sum of the other rewards would count that failure as 0, which may be the best score in the group.
        """
        models = [r for r in self.rewards if isinstance(r.function, GroupReward) and r.config.weight]
        for group in groups:
            # A pairwise judge has nothing to say about a group of one.
            expected = [r.label for r in models if len(group.rollouts) > 1 or not r.config.is_pairwise]
            for rollout in group.rollouts:
                if rollout.finish_reason == "timeout" or any(rollout.rewards[label] is None for label in expected):
                    rollout.reward = None


def _completion(example: Example, rollout: Rollout) -> Any:
    """As in TRL, it is a string or a list of messages, like its prompt."""
    return rollout.text if isinstance(example.prompt, str) else copy.deepcopy(reply_of(rollout))


def _as_list(label: str, result: Any, count: int) -> list[Any]:
    if isinstance(result, str | dict) or not isinstance(result, Iterable) or getattr(result, "ndim", 1) == 0:
        raise UserError(f"rewards: '{label}' must return a number or None per completion, not {result!r:.80}")
    values = list(result)
    if len(values) != count:
        raise UserError(f"rewards: '{label}' returned {len(values)} values for {count} completions")
    return values


def _add_reward(rollout: Rollout, reward: Reward, value: Any) -> None:
    """`value` is a number, or a number for each token. NaN counts as unscored, like None."""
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
    if math.isnan(total):
        rollout.rewards[label] = None
        return
    rollout.rewards[label] = total
    rollout.reward = (rollout.reward or 0.0) + weight * total
    if numbers.numel() > 1 and rollout.num_trained_tokens:
        # An observation's tokens are not trained, so their rewards go to the last trained token before them.
        last_trained = rollout.mask.cumsum(0) - 1  # [ids]
        earned = torch.zeros(rollout.num_trained_tokens).index_add_(
            0, last_trained, weight * numbers.float()
        )  # [trained tokens]
        rollout.token_rewards = earned if rollout.token_rewards is None else rollout.token_rewards + earned
