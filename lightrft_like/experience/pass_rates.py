"""`rollout.prompt_choice: pass_rate`, which prefers prompts that the model solves about half of the time."""

from collections.abc import Sequence

from lightrft_like.data.types import Group

_LEAST_CHANCE = 0.1  # a prompt that is too hard or too easy now may not stay so


class PassRates:
    def __init__(self, pass_reward: float) -> None:
        self.pass_reward = pass_reward
        self.by_row: dict[int, float] = {}

    def chance(self, row: int) -> float:
        """The chance that the row is taken. It follows the variance of a pass, which a group baseline learns from."""
        rate = self.by_row.get(row, 0.5)
        return max(_LEAST_CHANCE, 4 * rate * (1 - rate))

    def update(self, groups: Sequence[Group]) -> None:
        """A row's latest group counts as much as all its earlier ones together."""
        for group in groups:
            passes = [rollout.reward >= self.pass_reward for rollout in group.rollouts if rollout.reward is not None]
            if passes:
                rate = sum(passes) / len(passes)
                self.by_row[group.row] = (self.by_row.get(group.row, rate) + rate) / 2
