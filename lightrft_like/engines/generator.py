"""A frozen model with its engine, for all that samples without training: `generate`, `chat`, `eval` and a judge."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from lightrft_like.config import ModelConfig, RolloutConfig
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.types import Prompt, Rollout
from lightrft_like.distributed import World
from lightrft_like.engines.base import Request
from lightrft_like.engines.factory import make_engine
from lightrft_like.engines.native.engine import NativeEngine
from lightrft_like.errors import UserError
from lightrft_like.models.ilql import HEADS_FILE, with_heads
from lightrft_like.models.loading import ModelLoader
from lightrft_like.strategies import Runner, Strategy
from lightrft_like.strategies.ddp import Replicated
from lightrft_like.transformers_internals import optional_file


class Generator:
    """The constructor only checks the settings. The weights are read later, once the input has passed too."""

    model: Runner

    def __init__(
        self,
        model_config: ModelConfig,
        config: RolloutConfig,
        pretrained: Pretrained,
        strategy: Strategy,
        prompt_limit: int | None = None,
    ) -> None:
        if optional_file(pretrained.path, HEADS_FILE):
            if config.engine not in ("auto", "native"):
                raise UserError("rollout.engine: only `native` guides a result of `ilql` by its values")
            config = config.model_copy(update={"engine": "native"})
        self.model_config = model_config
        self.config = config
        self.pretrained = pretrained
        self.strategy = strategy
        self.engine = make_engine(config, pretrained, strategy, prompt_limit, model_config.load_in_4bit)

    def start(self, world: World, media_samples: Sequence[Prompt]) -> None:
        """Load the model, and start the engine in the memory that is left."""
        self.load_model(world, media_samples)
        self.engine.start()

    def load_model(self, world: World, media_samples: Sequence[Prompt], guidance: float | None = None) -> Runner:
        """Put the whole model on each rank of `world`. All of those ranks call it together.

        The model's fast paths are checked on `media_samples`. `guidance` replaces that of a result of `ilql`.
        """
        dtype = self.strategy.dtype
        actor = ModelLoader(self.model_config, self.pretrained, media_samples, world).actor(dtype)
        actor = with_heads(actor, self.pretrained.path, guidance, learns=False)
        settings = self.strategy.config
        if not isinstance(self.engine, NativeEngine):  # it has its own copy of the weights, so ours leaves the GPU
            settings = settings.model_copy(update={"offload_reference": True})
        self.model = Replicated(settings, world, dtype).frozen(actor)
        return self.model

    def awake(self) -> AbstractContextManager[None]:
        """The weights and the KV cache are on the device within this block."""
        return self.engine.awake(self.model)

    def generate(self, requests: Sequence[Request]) -> list[Rollout]:
        """All samples with their text, in the order of the requests. Call it within `awake`."""
        samples = []
        for request, rollouts in zip(requests, self.engine.generate(requests), strict=True):
            for rollout in rollouts:
                rollout.text = self.pretrained.chat.text(rollout.ids, request.prompt.text, self.config.stop)
                samples.append(rollout)
        return samples

    def close(self) -> None:
        self.engine.close()
