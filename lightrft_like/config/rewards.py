"""The entries of `rewards`, and the configuration of the reward server."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, SecretStr, model_validator

from lightrft_like.config.base import EngineName, Section, entries
from lightrft_like.config.data import MediaConfig
from lightrft_like.config.secrets import Url
from lightrft_like.errors import UserError

TOKEN_VARIABLE = "LIGHTRFT_REWARD_TOKEN"  # not a setting, since configurations are stored and shared
TRAINED_INPUT = ("instruction", "chat_template", "media")  # the `data` settings that a reward model keeps
_LOCAL = ("path", "processor_kwargs", "trust_remote_code", "precision")
_SETTINGS = {
    "model": (*_LOCAL, "head", "with_prompt", "text_pair"),
    "judge": (*_LOCAL, "mode", "instruction", "scale", "opponents", "max_new_tokens", "engine"),
    "remote": ("url", "dialect", "batch_size", "concurrency", "timeout_seconds", "retries"),
}


def reward_token() -> SecretStr | None:
    """The token of the reward server and its clients. One that was read from a file often ends in a newline."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise UserError(f"{TOKEN_VARIABLE}: a token may hold only printable ASCII characters")
    return SecretStr(token) if token else None


class RewardConfig(Section):
    name: str
    """A built-in name, `model`, `judge`, `remote`, module:function or file.py:function."""
    weight: float = 1.0
    """Factor in the summed reward."""
    label: str | None = None
    """Its name in the metrics."""
    path: str | None = None
    """`model`, `judge`: hub id or folder."""
    processor_kwargs: dict[str, Any] = {}
    """`model`, `judge`: as in the `model` section."""
    trust_remote_code: bool = False
    """`model`, `judge`: likewise."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`model`, `judge`: likewise."""
    head: str | None = None
    """`model`: the head, or a classifier's label, whose output is the reward. Default: the sum of our own heads."""
    with_prompt: bool = True
    """`model`: false shows it the response alone, without the prompt and its media."""
    text_pair: bool = False
    """`model`: encode prompt and response as a pair of texts, as cross-encoders were trained."""
    mode: Literal["pairwise", "rubric"] = "pairwise"
    """`judge`: compare the samples of a group in both orders, or score each by itself."""
    instruction: str | None = None
    """`judge`: what it is asked. Default: what it was trained with, or else a general question."""
    scale: tuple[float, float] = (1, 10)
    """`judge`, `rubric`: the lowest and the highest score, which become 0 and 1."""
    opponents: PositiveInt | None = None
    """`judge`, `pairwise`: each sample challenges this many of those after it. Default: all."""
    max_new_tokens: PositiveInt = 256
    """`judge`: limit on its answer."""
    engine: EngineName = "native"
    """`judge`: its sampler."""
    url: Url | None = None
    """`remote`: where requests are posted. Its login and its query are never stored or printed."""
    dialect: Literal["native", "lightrft", "openrlhf"] = "native"
    """`remote`: whose JSON the server speaks."""
    batch_size: PositiveInt | None = None
    """`remote`: samples in a request; `native` keeps groups whole. Default: 32, and 1 for `openrlhf`."""
    concurrency: PositiveInt = 8
    """`remote`: requests under way at once, per rank."""
    timeout_seconds: PositiveFloat = 300
    """`remote`: for one try."""
    retries: NonNegativeInt = 5
    """`remote`: further tries, after pauses that double from 1 second up to 30, or as `Retry-After` asks."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        own = _SETTINGS.get(self.name, ())
        others = [key for keys in _SETTINGS.values() for key in keys if key not in own]
        self.refuse_unused(others, f"on the reward '{self.name}'")
        if own and getattr(self, own[0]) is None:
            raise ValueError(f"{own[0]} is required, as in {{name: {self.name}, {own[0]}: ...}}")
        if self.url is not None and not re.match("https?://.", self.url.get_secret_value()):
            raise ValueError("url: it must begin with http:// or https://")
        self.refuse_unused(["scale" if self.mode == "pairwise" else "opponents"], f"in the mode '{self.mode}'")
        if self.scale[0] >= self.scale[1]:
            raise ValueError("scale: give the lowest score, then the highest")
        return self

    @property
    def is_pairwise(self) -> bool:
        return self.name == "judge" and self.mode == "pairwise"


Rewards = Annotated[tuple[RewardConfig, ...], entries("name")]


class ServerConfig(Section):
    host: str = "127.0.0.1"
    """Any address but loopback needs a token in the environment variable LIGHTRFT_REWARD_TOKEN."""
    port: int = Field(default=5000, ge=0, le=65535)
    """0 takes a free one."""
    max_request_megabytes: PositiveFloat = 64
    """A larger request gets status 413."""
    batch_size: PositiveInt = 64
    """Waiting requests are scored together, until they have this many samples."""
    stuck_seconds: PositiveFloat = 30
    """While one batch has taken longer than this, /health answers with status 503."""


class ServeConfig(Section):
    rewards: Rewards = ()
    """Summed, as in `train`."""
    server: ServerConfig = ServerConfig()
    """Where it listens, and how it batches requests."""
    media: MediaConfig = MediaConfig()
    """Limits on the media in a request."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.media.allow_urls:
            raise ValueError("media.allow_urls has no effect: the server never opens what a request names")
        return self
