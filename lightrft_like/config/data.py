"""The data section: sources, columns and media."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from lightrft_like.config.base import Section, entries


class Source(Section):
    path: str
    """File, folder, glob or hub id."""
    split: str | None = None
    """Which split of a hub set or folder, or which value of a file's `split` column; `all` takes every one."""
    subset: str | None = None
    """The configuration name of a hub set, or of a folder that is laid out like one."""
    weight: PositiveFloat | None = None
    """This source's share of the rows drawn. Without weights, sources are concatenated."""


Sources = Annotated[tuple[Source, ...], entries("path")]
Column = Literal[
    "prompt",
    "text",
    "context",
    "answer",
    "completion",
    "system",
    "choices",
    "tools",
    "images",
    "videos",
    "audios",
    "history",
    "reasoning",
    "chat_template_kwargs",
]


class MediaConfig(Section):
    allow_urls: bool = False
    """Fetch http(s) URLs that the data names."""
    max_pixels: PositiveInt = 64_000_000
    """A larger image or video frame is refused. To scale images down, use `model.processor_kwargs`."""
    max_megabytes: PositiveFloat = 1024
    """A larger file or download is refused."""
    max_audio_seconds: PositiveFloat = 600
    """A longer clip is refused, as is one longer than the model's own window."""
    max_video_seconds: PositiveFloat = 600
    """A longer video is refused."""
    video_fps: PositiveFloat = 2.0
    """Frames taken per second of video."""
    video_max_frames: int = Field(default=32, ge=2)
    """Frames are spread evenly over a video that would give more than this."""
    video_max_pixels: PositiveInt = 262_144
    """Larger frames are scaled down to this area as they are decoded."""


class DataConfig(Section):
    train: Sources = ()
    """File, folder, glob or hub id; or a list of them, each optionally {path, split, subset, weight}."""
    eval: Sources = ()
    """Held-out data, in the same form."""
    mixed: Sources = ()
    """For `train`: supervised rows or documents whose loss is added, with the weight algorithm.sft_coef."""
    columns: dict[Column, str | None] = {}
    """Your names for columns that are not recognised, such as {prompt: task, answer: meta.gold}; null ignores one."""
    system_prompt: str | None = None
    """Added to rows that have no system message of their own."""
    chat_template: bool = True
    """Make a plain string a user turn, if the model has a chat template."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Passed to the chat template, such as {enable_thinking: false}. A column of this name wins over it."""
    shuffle: bool = True
    """Visit the rows in a new seeded order on each pass."""
    max_prompt_tokens: PositiveInt | None = None
    """Limit on a prompt (for `sft`, a row), media included. Default: the context less the new tokens."""
    max_eval_rows: PositiveInt | None = None
    """Evaluate on this many rows of each source, from its start."""
    drop_invalid: bool = False
    """Drop and count broken or over-long rows, instead of stopping."""
    rows_per_step: PositiveInt = 16
    """For the offline trainers and for `mixed`: rows, or pairs, in one update, over all ranks."""
    min_reward: float | None = None
    """For `sft`: leave out rows whose `reward` is lower, or missing."""
    judge: bool = False
    """Read preference pairs, and train a judge that sees both candidates and gives a verdict."""
    instruction: str | None = None
    """What a judge is asked, or what a scalar model reads beside generated media. It may hold {prompt}."""
    reading_rules: Literal[1, 2] = 2
    """1 picks files, splits and columns as release 0.1.0 did. A run that began under those rules keeps them."""
    media: MediaConfig = MediaConfig()

    @model_validator(mode="after")
    def _check(self) -> Self:
        for role in ("train", "mixed"):
            if len({source.weight is None for source in getattr(self, role)}) > 1:
                raise ValueError(f"{role}: give a weight to every source or to none")
        if any(source.weight for source in self.eval):
            raise ValueError("eval: weight has no effect, since every row is evaluated once")
        return self
