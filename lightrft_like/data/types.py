"""The values that pass between the stages of a step. Nothing here is padded."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

Row = dict[str, Any]
Message = dict[str, Any]
Task = Literal["prompts", "supervised", "replies", "scores"]  # the last two read pairs, for `dpo` and `reward`
MediaKind = Literal["image", "video", "audio"]


class RowError(Exception):
    """Something is wrong with one row. The dataset adds which file and row it is."""


@dataclass(frozen=True)
class Media:
    """An image, video or clip that has not been read yet."""

    kind: MediaKind
    source: Any  # a Path, a URL, bytes, a PIL image, an array, or a list of frames
    rate: float | None = None  # samples or frames per second, for sources that do not carry it

    @property
    def reference(self) -> str:
        """How messages and outputs name it; its row has the rest. A URL loses its login and its query, often a key."""
        if isinstance(self.source, str) and not self.source.startswith("data:"):
            return re.sub(r"(?<=://)[^/?#]*@|[?#].*", "", self.source, flags=re.DOTALL)
        return str(self.source) if isinstance(self.source, Path) else f"embedded {self.kind}"

    @property
    def absolute(self) -> str:
        return str(self.source.absolute()) if isinstance(self.source, Path) else self.reference


@dataclass
class Example:
    """A row, whatever its layout was."""

    messages: list[Message]  # a content is a string, or a list of typed parts
    media: list[Media]  # in the order of the messages' parts
    prompt: str | list[Message]  # as rewards see it: a string where the row had a string
    columns: Row
    plain: bool = False  # the user's turn was a bare string, which needs no chat template
    tools: list[Any] | None = None  # descriptions for the chat template
    prefilled: bool = False  # the prompt ends in the assistant's opening words, which the response continues
    origins: dict[str, str] = field(default_factory=dict)  # which column filled each role
    recorded: bool = False  # a line of a run's trajectories, whose prompt is rendered and whose ids are known
    sides: "list[Example]" = field(default_factory=list)  # of a preference pair: this prompt with each candidate
    labels: dict[str, float] = field(default_factory=dict)  # per aspect: 1 if the first side wins, 0.5 for a tie, or 0
    margin: float = 0.0
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # the row's own `chat_template_kwargs`

    @property
    def all_media(self) -> list[Media]:
        """The prompt's media, and what each side of a pair adds to it."""
        return [*self.media, *(media for side in self.sides for media in side.media[len(self.media) :])]


@dataclass
class Pair:
    """Two candidates for one prompt: replies, or generated media."""

    prompt: Example
    candidates: tuple[list[Message] | Media, list[Message] | Media]
    labels: dict[str, float]  # as in Example; "preference" is the overall one
    margin: float = 0.0
    critique: str = ""  # reasons for the verdict, which may name the sides
    criteria: str = ""  # what this row was to be judged by


@dataclass(eq=False)
class Prompt:
    ids: list[int]  # with media placeholders expanded
    text: str = ""  # as rendered by the chat template
    media: dict[str, Any] = field(default_factory=dict)  # the processor's outputs, for a batch of one
    patches: int = 0  # roughly the tokens that the towers compute, which can be many times those in `ids`
    tower_outputs: dict[Any, Any] = field(default_factory=dict)  # of frozen towers and layers, kept between passes
    # For engines that run the processor themselves: one placeholder per item, and the items by kind.
    bare_ids: list[int] = field(default_factory=list)
    decoded: dict[MediaKind, list[Any]] = field(default_factory=dict)  # pictures; (frames, metadata); (wave, rate)
    # How to make a rollout's context again: text and sampled ids in turn, and the media that follows the row's own.
    pieces: list[str | list[int]] = field(default_factory=list)
    added: list[Media] = field(default_factory=list)

    def light(self) -> "Prompt":
        """Without the bulk, to be sent to other ranks or stored."""
        return Prompt(self.ids, patches=self.patches, pieces=self.pieces, added=self.added)


@dataclass(eq=False)
class Rollout:
    """What follows a prompt. Every float tensor is [trained tokens], on the CPU."""

    ids: list[int]
    # Which tokens are trained. It is aligned with the end of prompt + ids, and reaches back into the
    # prompt in supervised rows, where media may follow a trained turn.
    mask: Tensor
    finish_reason: str = "stop"
    text: str = ""
    reward: float | None = None
    rewards: dict[str, float | None] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)  # what reward functions logged about it
    turns: list[Message] = field(default_factory=list)  # of an episode: all that follows the prompt
    environment_reward: float | None = None
    # sampler_logprobs, token_rewards, old_logprobs, reference_logprobs, values, advantages, ...: as far as computed
    arrays: dict[str, Tensor] = field(default_factory=dict)
    # A rollout with media of its own cannot share the group's prompt. This stands for that and for `covered` ids.
    context: Prompt | None = None
    covered: int = 0

    @classmethod
    def sampled(cls, ids: list[int], logprobs: list[float], finish_reason: str) -> "Rollout":
        mask = torch.ones(len(ids), dtype=torch.bool)
        return cls(ids, mask, finish_reason, arrays={"sampler_logprobs": torch.tensor(logprobs)})

    @property
    def truncated(self) -> bool:
        return self.finish_reason in ("length", "turns")

    @property
    def tail(self) -> list[int]:
        return self.ids[self.covered :] if self.covered else self.ids

    @cached_property
    def trained(self) -> int:
        return int(self.mask.sum())


@dataclass(eq=False)
class Group:
    """A prompt and the rollouts that share it."""

    prompt: Prompt
    rollouts: list[Rollout]
    row: int = 0  # index in the data
    slot: int = 0  # place in the step, which identifies the group on every rank
    example: Example | None = None
    holder: int | None = None  # the rank that has the prompt's media in memory, if it has media
    step: int = 0  # whose weights sampled it
    labels: dict[str, float] = field(default_factory=dict)  # of a pair, as in Example
    margin: float = 0.0


def read_at_end(ids: Sequence[int]) -> Rollout:
    """A spare token follows `ids`, so that the state after them is read, as that token's prediction."""
    return Rollout([*ids, 0], torch.ones(1, dtype=torch.bool))
