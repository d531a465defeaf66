"""Rewards that need more than text and columns: the whole conversation, its media, and which samples share it."""

import itertools
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import torch

from lightrft_like.answers import text_of
from lightrft_like.config import DataConfig, MediaConfig, ModelConfig, RewardConfig, StrategyConfig
from lightrft_like.config.rewards import LocalModelConfig
from lightrft_like.data.encoding.encoder import Encoder
from lightrft_like.data.layouts.rows import Layouts
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.types import Example, Group, MediaKind, Message, Prompt, Rollout, RowError
from lightrft_like.distributed import World
from lightrft_like.errors import UserError
from lightrft_like.strategies import Strategy
from lightrft_like.strategies.ddp import Replicated
from lightrft_like.strategies.factory import compute_dtype

log = logging.getLogger(__name__)
LogMetric = Callable[[str, float], None]
_VIDEO_SAMPLING = {"video_fps", "video_max_frames", "video_max_pixels"}


def group_of(example: Example, completions: Sequence[str | None], rendered: str | None = None) -> Group:
    """For text that was not sampled here. A completion of None asks for a score of the prompt alone."""
    no_tokens = torch.zeros(0, dtype=torch.bool)
    rollouts = [Rollout([], no_tokens, "absent" if text is None else "stop", text or "") for text in completions]
    prompt_text = text_of(example.prompt) if rendered is None else rendered
    return Group(Prompt([], prompt_text), rollouts, example=example)


def reply_of(rollout: Rollout) -> list[Message]:
    """The messages that follow the prompt: one assistant turn, or all turns of an episode."""
    if rollout.finish_reason == "absent":
        return []
    return rollout.turns or [{"role": "assistant", "content": rollout.text}]


class GroupReward(ABC):
    """A reward that scores whole groups, and that may have to be loaded and closed."""

    offload = True  # keep the weights in host memory between uses, since the policy needs the device

    def __init__(self, config: RewardConfig) -> None:
        self.config = config
        self.media = MediaConfig()
        self.loaded = False

    def check_row(self, example: Example) -> None:  # noqa: B027 - optional
        """Raise RowError if it could never score this row. This may be called before `load`."""

    def load(self, world: World, media: MediaConfig, tokenizer: Any) -> None:
        """All ranks call it together; `score` then needs no other rank. `tokenizer` is the policy's, if known."""
        self.world = world
        self.media = media
        self.tokenizer = tokenizer
        self.loaded = True

    def close(self) -> None:
        self.loaded = False

    @abstractmethod
    def score(self, groups: Sequence[Group], log_metric: LogMetric) -> list[float | None]:
        """A score for each rollout of each group, or None where it failed."""

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any) -> list[float | None]:
        """TRL's convention, for use outside a run."""
        if not self.loaded:
            self.load(World.single(), MediaConfig(), None)
        try:
            groups = _groups_of_batch(prompts, completions, columns)
            for group in groups:
                assert group.example is not None
                self.check_row(group.example)
            return self.score(groups, columns.get("log_metric") or (lambda name, value: None))
        except RowError as error:
            raise UserError(f"rewards: '{self.config.name}': {error}") from error


def _groups_of_batch(prompts: Sequence[Any], completions: Sequence[Any], columns: Mapping[str, Any]) -> list[Group]:
    """Neighbouring samples with the same prompt and the same columns form a group."""
    per_row = {name: cells for name, cells in columns.items() if isinstance(cells, list) and name != "completion_ids"}
    rows = [{name: cells[i] for name, cells in per_row.items()} | {"prompt": p} for i, p in enumerate(prompts)]
    texts = [None if completion is None else text_of(completion) for completion in completions]
    layouts = Layouts(DataConfig(), False, get_args(MediaKind), finished=True)
    groups = []
    for _, samples in itertools.groupby(zip(rows, texts, strict=True), lambda sample: _comparable(sample[0])):
        equal_rows, group_texts = zip(*samples, strict=True)
        groups.append(group_of(layouts.example(equal_rows[0], Path.cwd()), group_texts))
    return groups


def _comparable(value: Any) -> Any:
    """Arrays and pictures have no usable `==`, so they are compared by identity."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    return value if isinstance(value, str | bytes | int | float | Path) else id(value)


class LocalReward(GroupReward):
    """A model on the trainer's own device, whole on each rank, with its own tokenizer and chat template."""

    config: LocalModelConfig
    max_tokens_per_batch: int | None = None
    _warned_of_refusal = False

    @cached_property
    def model_config(self) -> ModelConfig:
        return ModelConfig(**self.config.model_dump(include={"path", "processor_kwargs", "trust_remote_code"}))

    @cached_property
    def pretrained(self) -> Pretrained:
        return Pretrained(self.model_config, f"rewards: '{self.config.name}'")

    @cached_property
    def encoder(self) -> Encoder:
        """A model that was trained here gets its input as it did in training, within the job's limits on media."""
        stored = getattr(self.pretrained.config, "reward_input", None)
        if stored is None:
            return Encoder(self.pretrained, DataConfig(media=self.media))
        trained = DataConfig(**stored)
        media = self.media.model_copy(update=trained.media.model_dump(include=_VIDEO_SAMPLING))
        return Encoder(self.pretrained, trained.model_copy(update={"media": media}))

    def load(self, world: World, media: MediaConfig, tokenizer: Any) -> None:
        super().load(world, media, tokenizer)
        vars(self).pop("encoder", None)  # `check_row` may have made one, which lacks the job's limits on media

    def make_strategy(self, world: World) -> Strategy:
        settings = StrategyConfig(offload_reference=self.offload, max_tokens_per_batch=self.max_tokens_per_batch)
        return Replicated(settings, world, compute_dtype(self.config.precision, world.device))

    @abstractmethod
    def render(self, example: Example, reply: list[Message]) -> str:
        """The text that the model reads to score this reply. Raises RowError if its chat template refuses it."""

    def check_row(self, example: Example) -> None:
        name = f"the reward model '{self.config.path}'"
        if unsupported := {item.kind for item in example.media} - self.pretrained.preprocessors.keys():
            raise RowError(f"{name} takes no {min(unsupported)}")
        try:
            self.render(example, [{"role": "assistant", "content": "Yes."}])
        except RowError as error:
            raise RowError(f"{name} cannot read it: {error}") from error

    def warn_of_refusal(self, error: RowError) -> None:
        """The row has passed `check_row`, so only the sample's text is at fault, and that must not end a run."""
        if not self._warned_of_refusal:
            self._warned_of_refusal = True
            log.warning(
                "The reward model '%s' cannot read a sample: %s. Such samples are counted in `unscored`.",
                self.config.path,
                str(error).rstrip("."),
            )
