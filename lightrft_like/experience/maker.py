"""Prompts -> samples."""

from collections.abc import Callable, Sequence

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
        self.on_finished: Callable[[int], None] = lambda groups: None

    def sample(self, groups: Sequence[Group], step: int) -> None:
        config, requests = self.config, []
        for group in groups:
            group.step = step
            seeds = [(self.seed, _TRAINING, step, group.slot, member) for member in range(config.group_size)]
            hot = bool(config.first_token_temperature)
            requests.append(Request(group.prompt, seeds, config.temperature, hot_start=hot, trains=True))
        self._fill(groups, requests)

    def sample_once(self, groups: Sequence[Group], count: int = 1) -> None:
        """For evaluation. A row has the same seeds every time, so that two evaluations differ only by the model."""
        seeds = ([(self.seed, _EVALUATION, group.row, member) for member in range(count)] for group in groups)
        temperature = self.config.eval_temperature
        self._fill(groups, [Request(g.prompt, own, temperature) for g, own in zip(groups, seeds, strict=True)])

    def _fill(self, groups: Sequence[Group], requests: Sequence[Request]) -> None:
        if self.stage:
            self.stage.play(self.engine, groups, requests)
            self.on_finished(len(groups))
            return
        waiting = dict(zip(requests, groups, strict=True))
        self.engine.submit(requests)
        while (finished := self.engine.collect()) is not None:
            for request, rollouts in finished.items():
                waiting[request].rollouts = rollouts
                for rollout in rollouts:
                    rollout.text = self.pretrained.chat.text(rollout.ids, request.prompt.text, self.config.stop)
            self.on_finished(len(finished))
