"""Responses from a result, in one process."""

from typing import Any

from lightrft_like.config import Config
from lightrft_like.data.dataset import Dataset
from lightrft_like.data.encoding import Encoder
from lightrft_like.data.feed import batches_of
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.distributed import World
from lightrft_like.engines.native import NativeEngine
from lightrft_like.experience.maker import ExperienceMaker
from lightrft_like.models.ilql import with_heads
from lightrft_like.models.loading import ModelLoader
from lightrft_like.models.probe import media_samples
from lightrft_like.strategies import make_strategy

_ROWS_AT_ONCE = 64


def generate(config: Config, prompts: Any, guidance: float | None) -> list[str]:
    world = World.single()
    pretrained, strategy = Pretrained(config.model), make_strategy(config.strategy, config.model.precision, world)
    encoder = Encoder(pretrained, config.data)
    limit = pretrained.context and pretrained.context - config.rollout.max_new_tokens
    dataset = Dataset("eval", prompts, encoder, "prompts", limit)
    actor = ModelLoader(config.model, pretrained, media_samples(encoder), world).actor()
    engine, texts = NativeEngine(config.rollout, pretrained, strategy), []
    with engine.awake(strategy.frozen(with_heads(actor, pretrained.path, guidance, learns=False))):
        for groups in batches_of(dataset, range(len(dataset)), _ROWS_AT_ONCE, world):
            ExperienceMaker(config.rollout, engine, pretrained, config.run.seed).sample_once(groups)
            texts += [group.rollouts[0].text for group in groups]
    return texts
