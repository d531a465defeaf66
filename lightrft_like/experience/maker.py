"""Prompts -> scored samples."""

from collections.abc import Sequence

from lightrft_like.config import RolloutConfig
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.types import Group
from lightrft_like.engines.base import Engine, Request

_TRAINING, _EVALUATION = 1, 2  # separate streams of seeds


class ExperienceMaker:
    def __init__(self, config: RolloutConfig, engine: Engine, pretrained: Pretrained, seed: int) -> None:
        self.config, self.engine, self.pretrained, self.seed = config, engine, pretrained, seed

    def sample(self, groups: Sequence[Group], step: int) -> None:
        members = range(self.config.group_size)
        seeds = [[(self.seed, _TRAINING, step, group.slot, member) for member in members] for group in groups]
        self._fill(groups, seeds, self.config.temperature)

    def sample_once(self, groups: Sequence[Group]) -> None:
        """For evaluation. A row has the same seed every time, so that two evaluations differ only by the model."""
        self._fill(groups, [[(self.seed, _EVALUATION, group.row)] for group in groups], self.config.eval_temperature)

    def _fill(self, groups: Sequence[Group], seeds: Sequence[Sequence[tuple[int, ...]]], temperature: float) -> None:
        requests = [Request(group.prompt, own, temperature) for group, own in zip(groups, seeds, strict=True)]
        for group, rollouts in zip(groups, self.engine.generate(requests), strict=True):
            group.rollouts = rollouts
            for rollout in rollouts:
                rollout.text = self._cut(self.pretrained.completion_text(rollout.ids))

    def _cut(self, text: str) -> str:
        """The last token may run past the stop string. It is trained whole, but rewards do not see the excess."""
        return text[: min((text.find(stop) + len(stop) for stop in self.config.stop if stop in text), default=None)]
