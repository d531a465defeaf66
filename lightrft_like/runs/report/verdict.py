"""Whether a run is learning, and what looks wrong with it, in plain words."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any

import numpy as np

from lightrft_like.runs.report.history import History

# How often a test may find a change in a model that has not changed. It is strict, since a report is read many times.
_CHANCE = 0.001
_SHUFFLES, _BLOCKS, _LEAST_STEPS = 5000, 160, 10
_RECENT = 5  # steps


@dataclass(frozen=True)
class Finding:
    """How a metric has moved."""

    title: str
    before: str
    after: str
    gain: float  # of the later value over the earlier one
    better: int  # 1 if higher is better, -1 if lower is
    doubt: str | None  # why the gain is no evidence by itself

    @property
    def direction(self) -> int:
        """1 for better, -1 for worse, and 0 for no evidence."""
        return 0 if self.doubt else int(np.sign(self.gain)) * self.better

    def sentence(self, overall: int) -> str:
        """`overall` is the direction of the verdict, or 0 if it has none. The sentence never argues with it."""
        movement = f"{'rose' if self.gain > 0 else 'fell'} from {self.before} to {self.after}"
        if self.direction:
            return f"{self.title} {movement}."
        if not overall:
            return f"{self.title} was {self.before} and then {self.after}, {self.doubt}."
        if np.sign(self.gain) * self.better == overall:
            return f"{self.title} also {movement}."
        return f"{self.title} was {self.before} and then {self.after}."


@dataclass(frozen=True)
class Verdict:
    status: str  # learning, worse or unclear
    headline: str
    evidence: list[str]
    flags: list[str]


def change(values: np.ndarray) -> tuple[int, int]:
    """Whether the last third lies above (1) or below (-1) the first values, and how many of those tell most.

    If the model has not changed and rows are drawn at random, every order of the steps is as likely as this one. So a
    permutation test holds for any distribution of rewards, and it pays for the search over the number of first values.
    """
    if len(values) < _LEAST_STEPS:
        return 0, max(1, len(values) // 3)
    size = -(-len(values) // _BLOCKS)
    count = len(values) // size
    middle = count // 2 * size  # the steps that fill no block are taken out here, where they tell least
    blocks = np.delete(values, slice(middle, middle + len(values) % size)).reshape(count, size).mean(1)
    ranks = (blocks[:, None] > blocks).sum(1) + (blocks[:, None] == blocks).sum(1) / 2
    # As normal quantiles, so that no outlier decides and a few very low first steps still count.
    normal = np.array([NormalDist().inv_cdf(rank / count) for rank in ranks])
    orders = np.vstack([normal, np.random.default_rng(0).permuted(np.tile(normal, (_SHUFFLES, 1)), axis=1)])
    early, late = np.arange(1, count // 2 + 1), count // 3
    gaps = orders[:, -late:].mean(1, keepdims=True) - orders[:, : len(early)].cumsum(1) / early
    scores = gaps / np.sqrt(1 / early + 1 / late)  # [orders, numbers of first blocks]
    best = int(np.abs(scores[0]).argmax())
    sign, first = int(np.sign(scores[0, best])), int(early[best]) * size
    as_large = ((sign * scores).max(1) >= sign * scores[0, best] - 1e-9).mean()
    agrees = np.sign(values[-(len(values) // 3) :].mean() - values[:first].mean()) == sign
    return (sign, first) if as_large <= _CHANCE and agrees else (0, len(values) // 3)


def _mean_over(steps: np.ndarray, values: np.ndarray) -> str:
    span = f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
    return f"{values.mean():.3g} ({span})"


def _trend(history: History, name: str, title: str, better: int) -> Finding | None:
    steps, values = history.steps(name), history.values(name)
    if len(values) < 2:
        return None
    sign, first = change(values)
    last = max(1, len(values) // 3)
    before, after = _mean_over(steps[:first], values[:first]), _mean_over(steps[-last:], values[-last:])
    doubt = None
    if len(values) < _LEAST_STEPS:
        doubt = f"but it takes {_LEAST_STEPS} values to tell a trend from noise"
    elif not sign:
        doubt = "but the values are too few or too noisy to show a trend"
    return Finding(title, before, after, values[-last:].mean() - values[:first].mean(), better, doubt)


def _held_out_reward(history: History) -> Finding | None:
    """The first evaluation against the last. They share their rows, so treating them as independent is cautious."""
    steps, means, spreads = (
        history.steps("eval/reward"),
        history.values("eval/reward"),
        history.values("eval/reward_std"),
    )
    scored = history.values("eval/count") - history.values("eval/unscored")
    if min(len(means), len(spreads), len(scored)) < 2:
        return None
    counts, gain = scored[scored > 0][[0, -1]], means[-1] - means[0]
    variance = (spreads[0] ** 2 + spreads[-1] ** 2) / 2 + gain**2 / 4  # of both as one, as if nothing had changed
    clear = abs(gain) > NormalDist().inv_cdf(1 - _CHANCE) * math.sqrt(variance * (1 / counts).sum())
    before, after = _mean_over(steps[:1], means[:1]), _mean_over(steps[-1:], means[-1:])
    doubt = None if clear else "which is within the noise for that number of rows"
    return Finding(f"Held-out reward, on {counts[-1]:.0f} rows,", before, after, gain, 1, doubt)


def judge(history: History, settings: Mapping[str, Any]) -> Verdict:
    """`settings` is the configuration by dotted keys."""
    notes = []
    if history.changes:  # values from different code are not comparable
        step = history.changes[-1][0]
        history = history.since(step)
        notes.append(f"This covers the steps from {step} on, since the code changed there.")
    # A pairwise judge gives a group's samples their share of wins, whose mean is a half whatever the model learns.
    kinds = ((name, settings.get(key.replace(".name", ".mode"))) for key, name in settings.items() if ".name" in key)
    pairwise = ("judge", "pairwise") in kinds
    if pairwise:
        notes.append("A pairwise judge's mean is the same at every step, so it cannot show learning.")

    name, better = ("reward", 1) if "reward" in history.columns else ("loss", -1)
    training = _trend(history, name, f"Training {name}", better)
    ordered = settings.get("data.shuffle") is False or settings.get("rollout.prompt_choice") == "pass_rate"
    if training and training.direction and ordered:
        training = replace(training, doubt="but rows are not drawn at random, so later ones may just differ")
    held_out = _held_out_reward(history) or _trend(history, "eval/loss", "Held-out loss", -1)
    findings = sorted(filter(None, (training, held_out)), key=lambda finding: not finding.direction)
    setback = None if ordered else _setback(history, name, better)

    status, headline = _headline({finding.direction for finding in findings}, setback, len(history.values(name)))
    overall = {"learning": 1, "worse": -1}.get(status, 0)
    flags = [*filter(None, [setback]), *_constant_rewards(history, pairwise), *_other_flags(history, settings)]
    return Verdict(status, headline, [finding.sentence(overall) for finding in findings] + notes, flags)


def _headline(directions: set[int], setback: str | None, steps: int) -> tuple[str, str]:
    """The status, and the sentence for it."""
    if 1 in directions and (-1 in directions or setback):
        return "unclear", "The signs are mixed."
    if 1 in directions:
        return "learning", "The run is learning."
    if -1 in directions:
        return "worse", "The run is getting worse."
    if steps < _LEAST_STEPS:
        return "unclear", "It is too early to tell whether the run is learning."
    return "unclear", "There is no clear sign of learning."


def _setback(history: History, name: str, better: int) -> str | None:
    """The same test backwards in time: the latest steps against those that followed the run's first third."""
    start = len(history.values(name)) // 3
    steps, values = history.steps(name)[start:], history.values(name)[start:]
    (sign, last), first = change(values[::-1]), len(values) // 3
    if sign != better:
        return None
    before, after = _mean_over(steps[:first], values[:first]), _mean_over(steps[-last:], values[-last:])
    return f"The {name} has lately got worse, from {before} to {after}."


def _constant_rewards(history: History, pairwise: bool) -> Iterator[str]:
    means, spreads, tied = (history.values(name)[-_RECENT:] for name in ("reward", "reward_std", "tied_groups"))
    if len(means) > 1 and np.ptp(means) < 1e-9 and not spreads.any():
        always = np.ptp(history.values("reward")) < 1e-9
        advice = "Check the reward function." if always else "These prompts have nothing more to teach."
        yield f"The reward is constant: every sample of the last {len(means)} steps got {means[-1]:.3g}. {advice}"
        return
    if len(tied) == _RECENT and tied.min() == 1:
        yield f"The reward is constant within each group of the last {_RECENT} steps, so no sample is preferred."
    parts = [name for name in history.columns if name.startswith("reward/")]
    for name in parts[:20] if len(parts) > 1 else ():
        if (
            len(values := history.values(name)) >= _RECENT
            and np.ptp(values) < 1e-9
            and not (pairwise and abs(values[0] - 0.5) < 1e-9)
        ):
            label = name.removeprefix("reward/")[:80]
            yield f"The reward '{label}' is constant: its mean is {values[0]:.3g} at every step."


def _other_flags(history: History, settings: Mapping[str, Any]) -> Iterator[str]:
    truncated, entropy, losses = (history.values(name) for name in ("truncated", "entropy", "eval/loss"))
    one_token = settings.get("rollout.max_new_tokens") == 1  # such an answer cannot help reaching the limit
    if len(truncated) and (share := truncated[-_RECENT:].mean()) > 0.5 and not one_token:
        limits = "rollout.max_new_tokens" + " or rollout.max_turns" * ("turns" in history.columns)
        yield f"Most answers are truncated: {share:.0%} of the latest were cut off. Consider a larger {limits}."
    if (span := min(_RECENT, len(entropy) // 2)) > 1 and entropy[-span:].mean() < entropy[:span].mean() / 5:
        yield (
            f"Entropy is collapsing, from {entropy[:span].mean():.3g} to {entropy[-span:].mean():.3g}: the model has "
            "nearly stopped exploring. Unless the task is solved, lower optim.learning_rate or raise algorithm.kl_coef."
        )
    if len(losses) > 1 and losses[-1] > 1.1 * (low := losses.min()):
        step = history.steps("eval/loss")[losses.argmin()]
        yield f"The model may be overfitting: held-out loss is {losses[-1]:.3g}, and was {low:.3g} at step {step}."
