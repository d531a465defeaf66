"""Rewards that need more than text and columns: the whole conversation, its media, and which samples share it."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import torch

from lightrft_like.answers import text_of
from lightrft_like.config import DataConfig, MediaConfig, ModelConfig, RewardConfig, StrategyConfig
from lightrft_like.data.encoding.encoder import Encoder
from lightrft_like.data.layouts.rows import Layouts
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.types import Example, Group, MediaKind, Message, Prompt, Rollout, RowError
from lightrft_like.distributed import World
from lightrft_like.errors import UserError
from lightrft_like.strategies import Strategy
from lightrft_like.strategies.ddp import Replicated
from lightrft_like.strategies.factory import compute_dtype

Log = Callable[[str, float], None]


def group_of(example: Example, completions: Sequence[str | None], rendered: str | None = None) -> Group:
    """For text that was not sampled here. A completion of None asks for a score of the prompt alone."""
    nothing = torch.zeros(0, dtype=torch.bool)
    rollouts = [Rollout([], nothing, "absent" if text is None else "stop", text or "") for text in completions]
    return Group(Prompt([], text_of(example.prompt) if rendered is None else rendered), rollouts, example=example)


def reply_of(rollout: Rollout) -> list[Message]:
    if rollout.finish_reason == "absent":
        return []
    return rollout.turns or [{"role": "assistant", "content": rollout.text}]


class GroupReward(ABC):
    rests = True  # in host memory between uses; a server has the device to itself

    def __init__(self, config: RewardConfig) -> None:
        self.config, self.loaded = config, False

    def check_row(self, example: Example) -> None:  # noqa: B027 - optional
        """Raise RowError if it could never score this row."""

    def load(self, world: World, media: MediaConfig, tokenizer: Any) -> None:
        """All ranks call it together; `score` then needs no other rank. `tokenizer` is the policy's, if known."""
        self.world, self.media, self.tokenizer, self.loaded = world, media, tokenizer, True

    def close(self) -> None:
        self.loaded = False

    @abstractmethod
    def score(self, groups: Sequence[Group], log: Log) -> list[float | None]: ...

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any) -> list[float | None]:
        """TRL's convention, for use outside a run. Neighbours with the same prompt and media are a group."""
        if not self.loaded:
            self.load(World.single(), MediaConfig(), None)
        lists = {name: values for name, values in columns.items() if isinstance(values, list)}
        lists.pop("completion_ids", None)
        rows = [{name: values[i] for name, values in lists.items()} | {"prompt": p} for i, p in enumerate(prompts)]
        layouts, groups = Layouts(DataConfig(), False, get_args(MediaKind), finished=True), []
        try:
            for _, members in itertools.groupby(zip(rows, completions, strict=True), lambda item: _identity(item[0])):
                same, texts = zip(*members, strict=True)
                example = layouts.example(same[0], Path.cwd())
                groups.append(group_of(example, [None if text is None else text_of(text) for text in texts]))
                self.check_row(example)
            return self.score(groups, columns.get("log_metric") or (lambda *_: None))
        except RowError as error:
            raise UserError(f"rewards: '{self.config.name}': {error}") from error


def _identity(value: Any) -> Any:
    """Arrays cannot be compared, so they count by the object that they are."""
    if isinstance(value, dict | list | tuple):
        return [_identity(item) for item in (value.values() if isinstance(value, dict) else value)]
    return value if isinstance(value, str | bytes | int | float | Path) else id(value)


class LocalReward(GroupReward):
    """A model on the trainer's own device, whole on each rank, and in host memory between its uses."""

    max_tokens_per_batch: int | None = None

    @cached_property
    def model_config(self) -> ModelConfig:
        return ModelConfig(**self.config.model_dump(include={"path", "processor_kwargs", "trust_remote_code"}))

    @cached_property
    def pretrained(self) -> Pretrained:
        return Pretrained(self.model_config, f"rewards: '{self.config.name}'")

    def load(self, world: World, media: MediaConfig, tokenizer: Any) -> None:
        super().load(world, media, tokenizer)
        trained = DataConfig(**getattr(self.pretrained.config, "reward_input", {}))
        if hasattr(
            self.pretrained.config, "reward_input"
        ):  # it takes video as it did in training; limits are the job's
            media = media.model_copy(
                update=trained.media.model_dump(include={"video_fps", "video_max_frames", "video_max_pixels"})
            )
        self.encoder = Encoder(self.pretrained, trained.model_copy(update={"media": media}))

    def strategy(self, world: World) -> Strategy:
        dtype = compute_dtype(self.config.precision, world.device)
        settings = StrategyConfig(offload_reference=self.rests, max_tokens_per_batch=self.max_tokens_per_batch)
        return Replicated(settings, world, dtype)

    def check_row(self, example: Example) -> None:
        for kind in {item.kind for item in example.media} - self.pretrained.preprocessors.keys():
            if self.config.with_prompt:
                hint = "; with_prompt: false shows it the response alone" * (self.config.name == "model")
                raise RowError(f"the reward model '{self.config.path}' takes no {kind}{hint}")
