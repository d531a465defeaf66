"""ALIAS: this whole file goes once evaluation and the doctor have switched."""

from typing import Any

from lightrft_like.trainers import sampling


class Collector:  # ALIAS
    def __init__(self, job: Any, rewards: Any = (), tools: Any = (), environment: Any = None, maker: Any = None):
        self.job = job
        self.maker = maker or sampling.make_experience_maker(job, rewards, tools, environment)
        self.scorer, self.engine, self.close = self.maker.scorer, self.maker.engine, self.maker.close

    def start(self, actor: Any) -> None:
        self.actor = actor
        sampling.start(self.maker, self.job, actor)
