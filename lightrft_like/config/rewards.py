"""The entries of `rewards`, and the configuration of the reward server."""

import copy
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    SerializationInfo,
    model_validator,
)
from pydantic_core import to_jsonable_python

from lightrft_like.config.base import EngineName, Section, entries
from lightrft_like.config.data import MediaConfig
from lightrft_like.config.secrets import Url
from lightrft_like.errors import UserError

TOKEN_VARIABLE = "LIGHTRFT_REWARD_TOKEN"  # not a setting, since configurations are stored and shared
TRAINED_INPUT = ("instruction", "chat_template", "media")  # the `data` settings that a reward model keeps


def reward_token() -> SecretStr | None:
    """The token of the reward server and its clients. One that was read from a file often ends in a newline."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise UserError(f"{TOKEN_VARIABLE}: a token may hold only printable ASCII characters")
    return SecretStr(token) if token else None


class RewardConfig(Section):
    """An entry of `rewards`. A function needs no more than this; the other kinds, told by `name`, are subclasses."""

    name: str
    """A built-in name, `model`, `judge`, `remote`, module:function or file.py:function."""
    weight: float = 1.0
    """Factor in the summed reward."""
    label: str | None = None
    """Its name in the metrics."""

    @model_validator(mode="before")
    @classmethod
    def _drop_other_kinds_settings(cls, fields: Any) -> Any:
        """A stored entry spells out the settings of all kinds. Those of other kinds must have their defaults."""
        if not isinstance(fields, Mapping):
            return fields
        foreign = [key for key in fields if key in _KIND_DEFAULTS and key not in cls.model_fields]
        for key in foreign:
            if to_jsonable_python(fields[key], fallback=repr) != _KIND_DEFAULTS[key]:
                raise ValueError(f"{key} has no effect on the reward '{fields.get('name')}'")
        return {key: value for key, value in fields.items() if key not in foreign}

    def _require(self, key: str) -> None:
        if getattr(self, key) is None:
            raise ValueError(f"{key} is required, as in {{name: {self.name}, {key}: ...}}")

    @property
    def is_pairwise(self) -> bool:
        """Whether it compares the samples of a group with each other."""
        return False


class LocalModelConfig(RewardConfig):
    """What the rewards have in common that load a model in this process."""

    path: str | None = None
    """Hub id, folder, or a run's folder. It is required."""
    processor_kwargs: dict[str, Any] = {}
    """As in the `model` section."""
    trust_remote_code: bool = False
    """As in the `model` section."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """As in the `model` section."""

    @model_validator(mode="after")
    def _check_path(self) -> Self:
        self._require("path")
        return self


class ModelRewardConfig(LocalModelConfig):
    head: str | None = None
    """The head, or a classifier's label, whose output is the reward. Default: the sum of our own heads."""
    with_prompt: bool = True
    """False shows it the response alone, without the prompt and its media."""
    text_pair: bool = False
    """Encode prompt and response as a pair of texts, as cross-encoders were trained."""


class JudgeConfig(LocalModelConfig):
    mode: Literal["pairwise", "rubric"] = "pairwise"
    """Compare the samples of a group in both orders, or score each by itself."""
    instruction: str | None = None
    """What the judge is asked. Default: what it was trained with, or else a general question."""
    scale: tuple[float, float] = (1, 10)
    """For `rubric`: the lowest and the highest score, which become 0 and 1."""
    opponents: PositiveInt | None = None
    """For `pairwise`: each sample is compared with this many of those after it. Default: all."""
    max_new_tokens: PositiveInt = 256
    """Limit on the judge's answer."""
    engine: EngineName = "native"
    """The engine that generates the judge's answers."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.refuse_unused(["scale" if self.is_pairwise else "opponents"], f"in the mode '{self.mode}'")
        if self.scale[0] >= self.scale[1]:
            raise ValueError("scale: give the lowest score, then the highest")
        return self

    @property
    def is_pairwise(self) -> bool:
        return self.mode == "pairwise"


class RemoteRewardConfig(RewardConfig):
    url: Url | None = None
    """Where requests are posted. It is required. Its login and its query are never stored or printed."""
    dialect: Literal["native", "lightrft", "openrlhf"] = "native"
    """Whose JSON the server speaks."""
    batch_size: PositiveInt | None = None
    """Samples in a request; `native` keeps groups whole. Default: 32, and 1 for `openrlhf`."""
    concurrency: PositiveInt = 8
    """Requests under way at once, per rank."""
    timeout_seconds: PositiveFloat = 300
    """Limit on one try."""
    retries: NonNegativeInt = 5
    """Further tries, after pauses that double from 1 second up to 30, or as `Retry-After` asks."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._require("url")
        if self.url is not None and not re.match("https?://.", self.url.get_secret_value()):
            raise ValueError("url: it must begin with http:// or https://")
        return self


REWARD_KINDS: dict[str, type[RewardConfig]] = {
    "model": ModelRewardConfig,
    "judge": JudgeConfig,
    "remote": RemoteRewardConfig,
}
# The settings that only some kinds have, with their defaults as JSON.
_KIND_DEFAULTS = {
    key: to_jsonable_python(field.default)
    for kind in REWARD_KINDS.values()
    for key, field in kind.model_fields.items()
    if key not in RewardConfig.model_fields
}


def reward_config(entry: Any) -> RewardConfig:
    """Validate an entry as the kind that its name selects."""
    if isinstance(entry, RewardConfig):
        return entry
    name = str(entry.get("name")) if isinstance(entry, Mapping) else ""
    return REWARD_KINDS.get(name, RewardConfig).model_validate(entry)


def _dump_entry(entry: RewardConfig, info: SerializationInfo) -> dict[str, Any]:
    """A stored entry has the same keys whatever its kind, so that any two configurations compare key by key."""
    fields = entry.model_dump(
        mode=info.mode, context=info.context, exclude_unset=info.exclude_unset, exclude_defaults=info.exclude_defaults
    )
    if info.exclude_unset or info.exclude_defaults:
        return fields
    defaults = copy.deepcopy(_KIND_DEFAULTS)  # YAML would write a list that two entries share as an alias
    return dict.fromkeys(RewardConfig.model_fields) | defaults | fields


RewardEntry = Annotated[RewardConfig, BeforeValidator(reward_config), PlainSerializer(_dump_entry)]
Rewards = Annotated[tuple[RewardEntry, ...], entries("name")]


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
