"""Trying a job's rewards: on the model's own samples, and on responses that take no effort."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from lightrft_like.data.types import Group, Rollout
from lightrft_like.errors import UserError, first_line
from lightrft_like.experience.maker import ExperienceMaker
from lightrft_like.models.batching import rollouts_of
from lightrft_like.rewards.base import GroupReward
from lightrft_like.rewards.scorer import Scorer
from lightrft_like.tools.doctor.output import print_fact, print_line, print_quote, print_title
from lightrft_like.trainers.job import Job
from lightrft_like.trainers.summaries import known_mean, rewards_differ

_SHOWN_GROUPS = 4
_SHOWN_CHARACTERS = 600  # of a sample


def check_samples(job: Job, maker: ExperienceMaker, groups: list[Group], last_step: int) -> list[str]:
    """Generate and score as the first step would. Returns the warnings."""
    print_title(f"Samples: {job.config.rollout.group_size} for each of {len(groups)} prompts")
    for slot, group in enumerate(groups):
        group.slot = slot  # the seeds depend on it
    maker.make(groups, step=1, last_step=last_step)
    for group in groups[:_SHOWN_GROUPS]:
        _show_group(group, job.train.where(group.row))

    rollouts = rollouts_of(groups)
    useful = sum(map(rewards_differ, groups))
    truncated = fmean(rollout.truncated for rollout in rollouts)
    print_fact("useful groups", f"{useful} of {len(groups)} have rewards that differ")
    print_fact("truncated", f"{truncated:.0%}")

    warnings = []
    for label, first in rollouts[0].rewards.items():
        if len(rollouts) > 1 and all(rollout.rewards[label] == first for rollout in rollouts):
            warnings.append(
                f"The reward '{label}' is constant: it gave {_number(first)} to all {len(rollouts)} samples, and "
                "teaches nothing until that changes. --prompts tries more."
            )
    if not useful and not warnings and job.config.algorithm.needs_groups():
        warnings.append("Within each group all rewards are equal, so every advantage is 0.")
    if truncated > 0.5:
        warnings.append(f"{truncated:.0%} of the samples were cut off; see rollout.max_new_tokens.")
    return warnings


def _show_group(group: Group, origin: str) -> None:
    best = max(group.rollouts, key=lambda rollout: -math.inf if rollout.reward is None else rollout.reward)
    totals = " ".join(_number(rollout.reward) for rollout in group.rollouts)
    parts = ", ".join(f"{label} {_number(value)}" for label, value in best.rewards.items())
    print_line(f"{origin}: rewards {totals}")
    print_line(f"The best has {parts}; it ended by '{best.finish_reason}':")
    print_quote(best.text, _SHOWN_CHARACTERS)


def check_trivial_responses(job: Job, scorer: Scorer, groups: list[Group], last_step: int) -> list[str]:
    """An empty answer and a copy of the prompt should earn nothing. Returns the warnings."""
    print_title("Rewards without effort")
    sampled_mean = known_mean(rollout.reward for rollout in rollouts_of(groups))
    # Each with the share of rows on which it may earn a reward: a prompt may well hold its own answer now and then.
    trials = [
        ("an empty answer", [_answered(job, group, "") for group in groups], 0.0),
        ("a copy of the prompt", [_answered(job, group, _prompt_text(job, group)) for group in groups], 0.5),
    ]
    warnings = []
    for name, answered, allowed_share in trials:
        try:
            scorer.score(answered, 1, last_step)
        except UserError:
            raise
        except Exception as error:  # the user's own function, which training would meet with the same input
            warnings.append(f"A reward raises {type(error).__name__} on {name}: {first_line(error)}")
            continue
        rollouts = rollouts_of(answered)
        warnings += _check_earnings(scorer, name, rollouts, allowed_share)
        mean = known_mean(rollout.reward for rollout in rollouts)
        if mean is not None and sampled_mean is not None and mean > sampled_mean:
            warnings.append(
                f"{name.capitalize()} scores {mean:.3g} in all, above the samples' {sampled_mean:.3g}, "
                "so the model may learn to give it."
            )
    return warnings


def _check_earnings(scorer: Scorer, name: str, rollouts: Sequence[Rollout], allowed_share: float) -> list[str]:
    means = []
    warnings = []
    for reward in scorer.rewards:
        values = [rollout.rewards[reward.label] for rollout in rollouts]
        mean = _number(known_mean(values))
        means.append(f"{reward.label} {mean}")
        earning = sum(value is not None and value * reward.config.weight > 0 for value in values)
        # A model's scale has no natural zero, so a positive score says nothing.
        if earning > allowed_share * len(rollouts) and not isinstance(reward.function, GroupReward):
            warnings.append(f"{name.capitalize()} already earns {mean} of '{reward.label}'.")
    print_line(f"{name}: {', '.join(means) or 'no functions'}")
    return warnings


def _prompt_text(job: Job, group: Group) -> str:
    assert group.example is not None
    return "\n".join(map(job.train.encoder.content, group.example.messages))


def _answered(job: Job, group: Group, text: str) -> Group:
    """The group with one sample, as if the model had written this text and then stopped."""
    ids = [*job.train.encoder.tokenizer.encode(text, add_special_tokens=False), min(job.pretrained.eos_ids or [0])]
    rollout = Rollout.sampled(ids, [0.0] * len(ids), "stop")
    rollout.text = text
    return replace(group, rollouts=[rollout])


def _number(value: float | None) -> str:
    return "None" if value is None else f"{value:.3g}"
