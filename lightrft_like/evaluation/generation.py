"""Responses from a result, in one process."""

from contextlib import closing
from typing import Any

from lightrft_like.config import Config
from lightrft_like.config.defaults import response_limit
from lightrft_like.data.dataset import Dataset
from lightrft_like.data.encoding.encoder import Encoder
from lightrft_like.data.feed import batches_of
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.distributed import World
from lightrft_like.engines.factory import make_engine
from lightrft_like.errors import UserError
from lightrft_like.experience.maker import ExperienceMaker
from lightrft_like.models.ilql import GuidedActor, with_heads
from lightrft_like.models.loading import ModelLoader
from lightrft_like.models.probe import media_samples
from lightrft_like.strategies import make_strategy
from lightrft_like.trainers.setup import prompt_limit

_ROWS_AT_ONCE = 64


def generate(config: Config, prompts: Any, guidance: float | None) -> list[str]:
    world, pretrained = World.single(), Pretrained(config.model)
    strategy = make_strategy(config.strategy, config.model.precision, world)
    name = "native" if config.rollout.engine == "auto" else config.rollout.engine  # the others take long to start
    new_tokens = response_limit(config, pretrained.context)
    rollout = config.rollout.model_copy(update={"engine": name, "max_new_tokens": new_tokens})
    limit = prompt_limit(config, pretrained.context, new_tokens)
    encoder = Encoder(pretrained, config.data)
    dataset = Dataset("eval", prompts, encoder, "prompts", limit)

    texts: list[str] = []
    with closing(make_engine(rollout, pretrained, strategy, limit)) as engine:
        actor = ModelLoader(config.model, pretrained, media_samples(encoder), world).actor()
        actor = with_heads(actor, pretrained.path, guidance, learns=False)
        if isinstance(actor, GuidedActor) and name != "native":
            raise UserError("generate: only the engine `native` guides a result of `ilql` by its values")
        maker = ExperienceMaker(rollout, engine, pretrained.chat, config.run.seed, world)
        engine.start()
        with engine.awake(strategy.frozen(actor)):
            for groups in batches_of(dataset, range(len(dataset)), _ROWS_AT_ONCE, world):
                maker.sample_once(groups)
                texts += [group.rollouts[0].text for group in groups]
    return texts
