"""What is reported about a set of scored samples."""

import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any

from lightrft_like.data.types import Group, Rollout
from lightrft_like.errors import TrainingError
from lightrft_like.models.batching import rollouts_of
from lightrft_like.runs.folder import Record
from lightrft_like.runs.text_metrics import reflections, repetition

log = logging.getLogger(__name__)
_MAX_UNSCORED_STEPS = 3
_CONSTANT_STEPS = 5


def known_mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def group_differs(group: Group) -> bool:
    return len({rollout.reward for rollout in group.rollouts} - {None}) > 1


def trained_ids(rollout: Rollout) -> list[int]:
    return list(itertools.compress(rollout.ids, rollout.mask.tolist())) if rollout.turns else rollout.ids


def of_samples(groups: Sequence[Group], logged: Sequence[Mapping[str, list[float]]]) -> Record:
    """`logged` holds what reward functions passed to `log_metric`."""
    rollouts = rollouts_of(groups)
    scored = [rollout.reward for rollout in rollouts if rollout.reward is not None]
    labels = rollouts[0].rewards if rollouts else ()
    names = sorted({name for part in logged for name in part})
    tied = known_mean([not group_differs(group) for group in groups if len(group.rollouts) > 1])
    return {
        "reward": known_mean(scored),
        "reward_std": pstdev(scored) if scored else None,
        **{f"reward/{label}": known_mean([rollout.rewards[label] for rollout in rollouts]) for label in labels},
        **{f"logged/{name}": known_mean([value for part in logged for value in part.get(name, ())]) for name in names},
        "unscored": len(rollouts) - len(scored),
        **{f"unscored/{label}": sum(rollout.rewards[label] is None for rollout in rollouts) for label in labels},
        "completion_tokens": sum(rollout.trained for rollout in rollouts),
        "completion_length": known_mean([rollout.trained for rollout in rollouts]),
        "truncated": known_mean([rollout.truncated for rollout in rollouts]),
        "repetition": known_mean([repetition(trained_ids(rollout)) for rollout in rollouts]),
        "reflection": known_mean([reflections(rollout.text, rollout.turns) > 0 for rollout in rollouts]),
        **({} if tied is None else {"tied_groups": tied}),
        **(_of_episodes(rollouts) if rollouts and rollouts[0].turns else {}),
    }


def _of_episodes(rollouts: Sequence[Rollout]) -> Record:
    return {
        "turns": known_mean([sum(turn["role"] == "assistant" for turn in rollout.turns) for rollout in rollouts]),
        "tool_errors": sum(bool(turn.get("error")) for rollout in rollouts for turn in rollout.turns),
        "timeouts": sum(rollout.finish_reason == "timeout" for rollout in rollouts),
    }


def watch_rewards(groups: Sequence[Group], state: dict[str, Any]) -> None:
    """Stop when nothing gets scored, and warn of a reward that never tells two samples apart."""
    rollouts = rollouts_of(groups)
    state["unscored_steps"] = 0 if any(r.reward is not None for r in rollouts) else state["unscored_steps"] + 1
    if state["unscored_steps"] >= _MAX_UNSCORED_STEPS:
        raise TrainingError(f"for {_MAX_UNSCORED_STEPS} steps every reward was None or NaN, so nothing can be learnt")
    for label in rollouts[0].rewards if rollouts else ():
        steps = state["constant_steps"].get(label, 0)
        if steps is not None:  # None once it has varied
            values = {rollout.rewards[label] for rollout in rollouts}
            varied = len(values) > 1 or len(rollouts) == 1 or values == {None}  # such a function may only log
            state["constant_steps"][label] = None if varied else steps + 1
            if state["constant_steps"][label] == _CONSTANT_STEPS:
                log.warning("The reward '%s' has not varied in %d steps, so it teaches nothing.", label, steps + 1)
