"""Whether a run is learning, and what looks wrong with it, in plain words."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any

import numpy as np

from lightrft_like.runs.report.history import History

# How often a test may find a change in a model that has not changed. It is strict, since a report is read many times.
_SIGNIFICANCE = 0.001
_PERMUTATIONS = 5000
_MOST_BLOCKS = 160  # a longer run is averaged in blocks of steps, so that the test's cost does not grow with it
_LEAST_STEPS = 10
_CONSTANT = 1e-9  # values whose range is smaller count as equal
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
    """Test whether the last third of the values lies above or below the first ones.

    Returns the sign of the change, or 0 if chance can explain it, and how many first values it is measured against.
    If the model has not changed and rows are drawn at random, every order of the steps is as likely as this one. So a
    permutation test holds for any distribution of rewards. Each permutation may also pick its best number of first
    values, which corrects for that search.
    """
    third = len(values) // 3
    if len(values) < _LEAST_STEPS:
        return 0, max(1, third)
    block_size = math.ceil(len(values) / _MOST_BLOCKS)
    scores = _normal_scores(_block_means(values, block_size))
    permuted = np.random.default_rng(0).permuted(np.tile(scores, (_PERMUTATIONS, 1)), axis=1)
    statistics = _late_minus_early(np.vstack([scores, permuted]))  # the observed order is row 0

    best = int(np.abs(statistics[0]).argmax())
    sign = int(np.sign(statistics[0, best]))
    first_count = (best + 1) * block_size
    p_value = ((sign * statistics).max(axis=1) >= sign * statistics[0, best] - 1e-9).mean()
    means_agree = np.sign(values[-third:].mean() - values[:first_count].mean()) == sign  # ranks and means may differ
    return (sign, first_count) if p_value <= _SIGNIFICANCE and means_agree else (0, third)


def _block_means(values: np.ndarray, block_size: int) -> np.ndarray:
    """The steps that fill no block are taken out in the middle, which the test hardly looks at."""
    blocks, left_over = divmod(len(values), block_size)
    middle = blocks // 2 * block_size
    return np.delete(values, slice(middle, middle + left_over)).reshape(blocks, block_size).mean(axis=1)


def _normal_scores(values: np.ndarray) -> np.ndarray:
    """Ranks as normal quantiles, so that no outlier decides and a few very low first steps still count."""
    ranks = (values[:, None] > values).sum(axis=1) + (values[:, None] == values).sum(axis=1) / 2
    return np.array([NormalDist().inv_cdf(rank / len(values)) for rank in ranks])


def _late_minus_early(orders: np.ndarray) -> np.ndarray:
    """[orders, blocks] -> [orders, blocks // 2]: z-scores of the last third against the first 1, 2, ... blocks."""
    blocks = orders.shape[1]
    late_count = blocks // 3
    early_counts = np.arange(1, blocks // 2 + 1)
    late_mean = orders[:, -late_count:].mean(axis=1, keepdims=True)
    early_means = orders[:, : blocks // 2].cumsum(axis=1) / early_counts
    return (late_mean - early_means) / np.sqrt(1 / early_counts + 1 / late_count)


def _mean_over(steps: np.ndarray, values: np.ndarray) -> str:
    span = f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
    return f"{values.mean():.3g} ({span})"


def _trend(history: History, name: str, title: str, better: int) -> Finding | None:
    steps = history.steps(name)
    values = history.values(name)
    if len(values) < 2:
        return None
    sign, first = change(values)
    last = max(1, len(values) // 3)
    before = _mean_over(steps[:first], values[:first])
    after = _mean_over(steps[-last:], values[-last:])
    doubt = None
    if len(values) < _LEAST_STEPS:
        doubt = f"but it takes {_LEAST_STEPS} values to tell a trend from noise"
    elif not sign:
        doubt = "but the values are too few or too noisy to show a trend"
    return Finding(title, before, after, values[-last:].mean() - values[:first].mean(), better, doubt)


def _held_out_reward(history: History) -> Finding | None:
    """The first evaluation against the last. They share their rows, so treating them as independent is cautious."""
    steps = history.steps("eval/reward")
    means = history.values("eval/reward")
    spreads = history.values("eval/reward_std")
    scored = history.values("eval/count") - history.values("eval/unscored")
    if min(len(means), len(spreads), len(scored)) < 2:
        return None
    counts = scored[scored > 0][[0, -1]]
    gain = means[-1] - means[0]
    pooled_variance = (spreads[0] ** 2 + spreads[-1] ** 2) / 2 + gain**2 / 4  # as if nothing had changed
    standard_error = math.sqrt(pooled_variance * (1 / counts).sum())
    is_significant = abs(gain) > NormalDist().inv_cdf(1 - _SIGNIFICANCE) * standard_error
    before = _mean_over(steps[:1], means[:1])
    after = _mean_over(steps[-1:], means[-1:])
    doubt = None if is_significant else "which is within the noise for that number of rows"
    return Finding(f"Held-out reward, on {counts[-1]:.0f} rows,", before, after, gain, 1, doubt)


def judge(history: History, settings: Mapping[str, Any]) -> Verdict:
    """`settings` is the configuration by dotted keys."""
    notes = []
    if history.changes:  # values from different code are not comparable
        step = history.changes[-1][0]
        history = history.since(step)
        notes.append(f"This covers the steps from {step} on, since the code changed there.")
    # A pairwise judge gives a group's samples their share of wins, whose mean is a half whatever the model learns.
    pairwise = _has_pairwise_judge(settings)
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
    flags = [
        setback,
        *_constant_rewards(history, pairwise),
        _truncation(history, settings),
        _entropy_collapse(history),
        _overfitting(history),
    ]
    evidence = [finding.sentence(overall) for finding in findings]
    return Verdict(status, headline, evidence + notes, [flag for flag in flags if flag])


def _has_pairwise_judge(settings: Mapping[str, Any]) -> bool:
    judges = [
        key.removesuffix(".name") for key, value in settings.items() if key.endswith(".name") and value == "judge"
    ]
    return any(settings.get(f"{entry}.mode") == "pairwise" for entry in judges)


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
    steps = history.steps(name)[start:]
    values = history.values(name)[start:]
    sign, last = change(values[::-1])
    first = len(values) // 3
    if sign != better:
        return None
    before = _mean_over(steps[:first], values[:first])
    after = _mean_over(steps[-last:], values[-last:])
    return f"The {name} has lately got worse, from {before} to {after}."


def _constant_rewards(history: History, pairwise: bool) -> Iterator[str]:
    means, spreads, tied = (history.values(name)[-_RECENT:] for name in ("reward", "reward_std", "tied_groups"))
    if len(means) > 1 and np.ptp(means) < _CONSTANT and not spreads.any():
        always = np.ptp(history.values("reward")) < _CONSTANT
        advice = "Check the reward function." if always else "These prompts have nothing more to teach."
        yield f"The reward is constant: every sample of the last {len(means)} steps got {means[-1]:.3g}. {advice}"
        return
    if len(tied) == _RECENT and tied.min() == 1:
        yield f"The reward is constant within each group of the last {_RECENT} steps, so no sample is preferred."
    parts = [name for name in history.columns if name.startswith("reward/")]
    if len(parts) < 2:
        return
    for name in parts[:20]:
        values = history.values(name)
        if len(values) < _RECENT or np.ptp(values) >= _CONSTANT:
            continue
        if not (pairwise and abs(values[0] - 0.5) < _CONSTANT):
            label = name.removeprefix("reward/")[:80]
            yield f"The reward '{label}' is constant: its mean is {values[0]:.3g} at every step."


def _truncation(history: History, settings: Mapping[str, Any]) -> str | None:
    recent = history.values("truncated")[-_RECENT:]
    one_token = settings.get("rollout.max_new_tokens") == 1  # such an answer cannot help reaching the limit
    if one_token or not len(recent) or recent.mean() <= 0.5:
        return None
    limits = "rollout.max_new_tokens or rollout.max_turns" if "turns" in history.columns else "rollout.max_new_tokens"
    return f"Most answers are truncated: {recent.mean():.0%} of the latest were cut off. Consider a larger {limits}."


def _entropy_collapse(history: History) -> str | None:
    entropy = history.values("entropy")
    span = min(_RECENT, len(entropy) // 2)
    if span < 2:
        return None
    before = entropy[:span].mean()
    after = entropy[-span:].mean()
    if after >= before / 5:
        return None
    return (
        f"Entropy is collapsing, from {before:.3g} to {after:.3g}: the model has nearly stopped exploring. "
        "Unless the task is solved, lower optim.learning_rate or raise algorithm.kl_coef."
    )


def _overfitting(history: History) -> str | None:
    losses = history.values("eval/loss")
    if len(losses) < 2 or losses[-1] <= 1.1 * losses.min():
        return None
    step = history.steps("eval/loss")[losses.argmin()]
    return (
        f"The model may be overfitting: held-out loss is {losses[-1]:.3g}, and was {losses.min():.3g} at step {step}."
    )
