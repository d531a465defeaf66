"""Prompts -> samples."""

from collections.abc import Sequence

from lightrft_like.config import RolloutConfig
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.types import Group
from lightrft_like.engines.base import Engine, Request
from lightrft_like.experience.episodes import Stage

_TRAINING, _EVALUATION = 1, 2  # separate streams of seeds


class ExperienceMaker:
    def __init__(
        self, config: RolloutConfig, engine: Engine, pretrained: Pretrained, seed: int, stage: Stage | None = None
    ) -> None:
        self.config, self.engine, self.pretrained, self.seed, self.stage = config, engine, pretrained, seed, stage

    def sample(self, groups: Sequence[Group], step: int) -> None:
        config, requests = self.config, []
        for group in groups:
            group.step = step
            seeds = [(self.seed, _TRAINING, step, group.slot, member) for member in range(config.group_size)]
            hot = bool(config.first_token_temperature)
            requests.append(Request(group.prompt, seeds, config.temperature, hot_start=hot, trains=True))
        self._fill(groups, requests)

    def sample_once(self, groups: Sequence[Group]) -> None:
        """For evaluation. A row has the same seed every time, so that two evaluations differ only by the model."""
        temperature = self.config.eval_temperature
        self._fill(groups, [Request(g.prompt, [(self.seed, _EVALUATION, g.row, 0)], temperature) for g in groups])

    def _fill(self, groups: Sequence[Group], requests: Sequence[Request]) -> None:
        if self.stage:
            self.stage.play(self.engine, groups, requests)
            return
        for group, rollouts in zip(groups, self.engine.generate(requests), strict=True):
            group.rollouts = rollouts
            for rollout in rollouts:
                rollout.text = self.pretrained.completion_text(rollout.ids, self.config.stop)
