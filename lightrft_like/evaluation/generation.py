"""`lightrft_like.generate`: one response to each prompt, in one process."""

from contextlib import closing
from typing import Any

from lightrft_like.config import Config
from lightrft_like.config.defaults import response_limit
from lightrft_like.data.dataset import Dataset
from lightrft_like.data.encoding.encoder import Encoder
from lightrft_like.data.feed import batches_of
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.distributed import World
from lightrft_like.engines.generator import Generator
from lightrft_like.experience.maker import ExperienceMaker
from lightrft_like.models.probe import media_samples
from lightrft_like.strategies import make_strategy
from lightrft_like.trainers.setup import prompt_limit

_ROWS_AT_ONCE = 64


def generate(config: Config, prompts: Any, guidance: float | None) -> list[str]:
    world = World.single()
    pretrained = Pretrained(config.model)
    strategy = make_strategy(config.strategy, config.model.precision, world)
    engine = "native" if config.rollout.engine == "auto" else config.rollout.engine  # the others take long to start
    new_tokens = response_limit(config, pretrained.context)
    rollout = config.rollout.model_copy(update={"engine": engine, "max_new_tokens": new_tokens})
    encoder = Encoder(pretrained, config.data)
    dataset = Dataset("eval", prompts, encoder, "prompts", prompt_limit(config, pretrained.context, new_tokens))

    texts: list[str] = []
    with closing(Generator(config.model, rollout, pretrained, strategy, dataset.limit)) as generator:
        # The experience maker gives each row the seed that it has in `eval`.
        maker = ExperienceMaker(rollout, generator.engine, pretrained.chat, config.run.seed, world)
        maker.start(generator.load_model(world, media_samples(encoder), guidance))
        with generator.awake():
            for groups in batches_of(dataset, range(len(dataset)), _ROWS_AT_ONCE, world):
                maker.sample_for_eval(groups)
                texts += [group.rollouts[0].text for group in groups]
    return texts
