"""The metrics of a set of scored samples, and a watch for rewards that teach nothing."""

import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, pstdev

from lightrft_like.data.types import Group, Rollout
from lightrft_like.errors import TrainingError
from lightrft_like.models.batching import rollouts_of
from lightrft_like.runs.files import Record
from lightrft_like.runs.text_metrics import reflections, repetition

log = logging.getLogger(__name__)
_MAX_UNSCORED_STEPS = 3
_CONSTANT_STEPS = 5


def known_mean(values: Iterable[float | None]) -> float | None:
    """The mean of the values that are not None."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def rewards_differ(group: Group) -> bool:
    return len({rollout.reward for rollout in group.rollouts} - {None}) > 1


def trained_ids(rollout: Rollout) -> list[int]:
    """The model's own tokens, without an episode's observations."""
    return list(itertools.compress(rollout.ids, rollout.mask.tolist())) if rollout.turns else rollout.ids


def of_samples(groups: Sequence[Group], logged: Sequence[Mapping[str, list[float]]]) -> Record:
    """`logged` holds what reward functions passed to `log_metric`, with an entry for each rank and call."""
    rollouts = rollouts_of(groups)
    rewards = [rollout.reward for rollout in rollouts if rollout.reward is not None]
    reward_names = list(rollouts[0].rewards) if rollouts else []

    metrics: Record = {"reward": known_mean(rewards), "reward_std": pstdev(rewards) if rewards else None}
    for name in reward_names:
        metrics[f"reward/{name}"] = known_mean(rollout.rewards[name] for rollout in rollouts)
    for name in sorted({name for entry in logged for name in entry}):
        metrics[f"logged/{name}"] = known_mean(value for entry in logged for value in entry.get(name, ()))
    metrics["unscored"] = len(rollouts) - len(rewards)
    for name in reward_names:
        metrics[f"unscored/{name}"] = sum(rollout.rewards[name] is None for rollout in rollouts)

    metrics["completion_tokens"] = sum(rollout.num_trained_tokens for rollout in rollouts)
    metrics["completion_length"] = known_mean(rollout.num_trained_tokens for rollout in rollouts)
    metrics["truncated"] = known_mean(rollout.truncated for rollout in rollouts)
    metrics["repetition"] = known_mean(repetition(trained_ids(rollout)) for rollout in rollouts)
    metrics["reflection"] = known_mean(reflections(rollout.text, rollout.turns) > 0 for rollout in rollouts)
    ties = [not rewards_differ(group) for group in groups if len(group.rollouts) > 1]
    if ties:
        metrics["tied_groups"] = fmean(ties)
    if rollouts and rollouts[0].turns:
        metrics |= _of_episodes(rollouts)
    return metrics


def _of_episodes(rollouts: Sequence[Rollout]) -> Record:
    return {
        "turns": known_mean([sum(turn["role"] == "assistant" for turn in rollout.turns) for rollout in rollouts]),
        "tool_errors": sum(bool(turn.get("error")) for rollout in rollouts for turn in rollout.turns),
        "timeouts": sum(rollout.finish_reason == "timeout" for rollout in rollouts),
    }


def add_logged(metrics: Record, logged: Mapping[str, float | None], source: str) -> None:
    """Add what a user's loss or advantage has logged. If a name is taken already, it gets the `source` in front."""
    for name, value in logged.items():
        key = f"logged/{name}"
        metrics[f"logged/{source}_{name}" if key in metrics else key] = value


@dataclass
class RewardWatch:
    """Stops a run in which nothing gets scored, and warns of a reward that never tells two samples apart."""

    unscored_steps: int = 0  # in a row
    constant_steps: dict[str, int | None] = field(default_factory=dict)  # by reward; None once it has varied

    def check(self, groups: Sequence[Group]) -> None:
        rollouts = rollouts_of(groups)
        any_scored = any(rollout.reward is not None for rollout in rollouts)
        self.unscored_steps = 0 if any_scored else self.unscored_steps + 1
        if self.unscored_steps >= _MAX_UNSCORED_STEPS:
            raise TrainingError(
                f"for {_MAX_UNSCORED_STEPS} steps every reward was None or NaN, so nothing can be learnt"
            )
        if rollouts:
            for name in rollouts[0].rewards:
                self._check_varies(name, [rollout.rewards[name] for rollout in rollouts])

    def _check_varies(self, name: str, values: list[float | None]) -> None:
        steps = self.constant_steps.get(name, 0)
        if steps is None:
            return
        only_logs = set(values) == {None}  # a function that never scores is there to call `log_metric`
        if len(set(values)) > 1 or len(values) == 1 or only_logs:
            self.constant_steps[name] = None
            return
        self.constant_steps[name] = steps + 1
        if steps + 1 == _CONSTANT_STEPS:
            log.warning("The reward '%s' has not varied in %d steps, so it teaches nothing.", name, _CONSTANT_STEPS)
