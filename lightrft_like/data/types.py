"""The values that pass between the stages of a step. Nothing here is padded."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

Row = dict[str, Any]
Message = dict[str, Any]
# What a dataset makes of its rows. "replies" (for `dpo`) and "scores" (for `reward`) both read preference pairs.
Task = Literal["prompts", "supervised", "replies", "scores"]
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
        """Its name in messages and outputs. A URL is given without its login and its query, which may hold a key."""
        if isinstance(self.source, str) and not self.source.startswith("data:"):
            return re.sub(r"(?<=://)[^/?#]*@|[?#].*", "", self.source, flags=re.DOTALL)
        return str(self.source) if isinstance(self.source, Path) else f"embedded {self.kind}"

    @property
    def absolute(self) -> str:
        """Like `reference`, but a file's path is absolute."""
        return str(self.source.absolute()) if isinstance(self.source, Path) else self.reference


@dataclass
class Example:
    """A row of a dataset, in one form for all the layouts that we read."""

    messages: list[Message]  # a content is a string, or a list of typed parts
    media: list[Media]  # in the order of the messages' parts
    prompt: str | list[Message]  # as rewards see it: a string where the row had a string
    columns: Row  # for reward functions and environments
    plain: bool = False  # the user's turn was a bare string, which needs no chat template
    tools: list[Any] | None = None  # descriptions for the chat template
    prefilled: bool = False  # the prompt ends in the assistant's opening words, which the response continues
    origins: dict[str, str] = field(default_factory=dict)  # for messages: the column that gave the prompt, and so on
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
    """A tokenised prompt, with its media."""

    ids: list[int]  # with media placeholders expanded
    text: str = ""  # as rendered by the chat template
    media: dict[str, Any] = field(default_factory=dict)  # the processor's outputs, for a batch of one
    patches: int = 0  # roughly the tokens that the vision and audio towers compute, often many more than `ids`
    tower_outputs: dict[Any, Any] = field(default_factory=dict)  # a cache of what frozen towers and layers gave

    # For engines that run the processor themselves.
    bare_ids: list[int] = field(default_factory=list)  # with one placeholder for each media item
    decoded: dict[MediaKind, list[Any]] = field(default_factory=dict)  # pictures; (frames, metadata); (wave, rate)

    # What it takes to encode the prompt again, if an episode has added to the row's own.
    pieces: list[str | list[int]] = field(default_factory=list)  # text and sampled ids, alternating
    added: list[Media] = field(default_factory=list)  # the observations' media, which follows the row's

    def without_media(self) -> "Prompt":
        """A small copy, to be sent to other ranks or stored. The dataset can restore the rest."""
        return Prompt(self.ids, patches=self.patches, pieces=self.pieces, added=self.added)


@dataclass(eq=False)
class Rollout:
    """One response to a prompt, or one episode, with all that a step computes for it."""

    ids: list[int]  # all that follows the prompt
    # Which tokens are trained. It is aligned with the end of prompt + ids. In supervised rows it may reach back into
    # the prompt, since media may follow a trained turn.
    mask: Tensor
    finish_reason: str = "stop"
    text: str = ""
    reward: float | None = None  # the weighted sum of `rewards`; None if the sample is unscored
    rewards: dict[str, float | None] = field(default_factory=dict)  # by the reward's name
    extras: dict[str, Any] = field(default_factory=dict)  # what reward functions logged about it
    turns: list[Message] = field(default_factory=list)  # of an episode: all messages that follow the prompt
    environment_reward: float | None = None

    # A rollout with media of its own cannot share the group's prompt. It has a `context` instead, which holds the
    # group's prompt and the first `covered` of `ids`, up to its last media item.
    context: Prompt | None = None
    covered: int = 0

    # Each of these is [trained tokens], on the CPU. It is None until it is computed, which not every algorithm does.
    sampler_logprobs: Tensor | None = None  # the engine's, under the weights that drew the sample
    token_rewards: Tensor | None = None  # the part of `reward` that a function gave token by token
    old_logprobs: Tensor | None = None  # the actor's, at the start of the step
    entropy: Tensor | None = None  # of the actor's distribution, at the start of the step
    reference_logprobs: Tensor | None = None
    values: Tensor | None = None  # the critic's, at the start of the step
    advantages: Tensor | None = None
    returns: Tensor | None = None  # the critic's targets
    high_entropy: Tensor | None = None  # bool: the tokens that algorithm.high_entropy_share keeps

    @classmethod
    def sampled(cls, ids: list[int], logprobs: list[float], finish_reason: str) -> "Rollout":
        """A response from an engine. All its tokens are trained."""
        mask = torch.ones(len(ids), dtype=torch.bool)
        return cls(ids, mask, finish_reason, sampler_logprobs=torch.tensor(logprobs))

    @property
    def truncated(self) -> bool:
        return self.finish_reason in ("length", "turns")

    @property
    def tail(self) -> list[int]:
        """The ids that follow `context`, or all of them if there is none."""
        return self.ids[self.covered :] if self.covered else self.ids

    @cached_property
    def num_trained_tokens(self) -> int:
        """The number of trained tokens."""
        return int(self.mask.sum())


@dataclass(eq=False)
class Group:
    """A prompt and the rollouts that share it."""

    prompt: Prompt
    rollouts: list[Rollout]
    row: int = 0  # the prompt's index in the dataset
    slot: int = 0  # its index among the step's prompts on all ranks, which orders the groups and seeds their samples
    example: Example | None = None  # only on the rank that loaded the row
    media_rank: int | None = None  # the rank that has decoded the group's media; None if it has none
    step: int = 0  # the step whose weights sampled it
    labels: dict[str, float] = field(default_factory=dict)  # of a preference pair, as in Example
    margin: float = 0.0

    def without_media(self) -> "Group":
        """A small copy, to be sent to other ranks or stored."""
        rollouts = [
            replace(rollout, context=rollout.context.without_media() if rollout.context else None)
            for rollout in self.rollouts
        ]
        return replace(self, prompt=self.prompt.without_media(), rollouts=rollouts, example=None)


def select(groups: Sequence[Group], keep: Callable[[Rollout], bool]) -> list[Group]:
    """The groups with only the rollouts that `keep` accepts. A group that has none left is dropped."""
    selected = [replace(group, rollouts=list(filter(keep, group.rollouts))) for group in groups]
    return [group for group in selected if group.rollouts]


def computed(tensor: Tensor | None) -> Tensor:
    """A rollout's per-token field, where an earlier part of the step must have filled it."""
    assert tensor is not None
    return tensor


def read_at_end(ids: Sequence[int]) -> Rollout:
    """A rollout that makes a model give its state after `ids`.

    Models return the state that predicts each trained token, so one dummy token is appended and marked as trained.
    """
    return Rollout([*ids, 0], torch.ones(1, dtype=torch.bool))
