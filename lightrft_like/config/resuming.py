"""Which settings may change when a run resumes, and which it keeps."""

import re
from operator import attrgetter
from typing import Any, TypeVar

from lightrft_like.config.base import Section
from lightrft_like.config.defaults import with_defaults
from lightrft_like.config.loading import dotted_fields
from lightrft_like.config.root import Config

AnySection = TypeVar("AnySection", bound=Section)

# These leave the mathematics alone, so they may change when a run resumes.
_RESUMABLE = (
    "strategy.", "run.", "rollout.engine", "rollout.tensor_parallel", "rollout.memory_fraction", "rollout.cache_gb",
    "rollout.max_logprob_gap", "model.attention", "model.gradient_checkpointing", "algorithm.max_refills",
    "ilql.guidance", "data.drop_invalid",
)  # fmt: skip
_RESUMABLE_IN_REWARDS = re.compile(r"rewards\.\d+\.(url|timeout_seconds|retries|concurrency|batch_size|engine)")
# These say where files are. If a checkpoint has fingerprints, then the files' content is compared instead.
_MODEL_PATHS = ("model.path", "model.critic_path", "model.adapter", "model.chat_template")


def _may_change(key: str) -> bool:
    return key != "run.seed" and bool(key.startswith(_RESUMABLE) or _RESUMABLE_IN_REWARDS.fullmatch(key))


def conflicts(config: Config, earlier: Config, model_may_move: bool = False) -> list[str]:
    """The differences that rule out resuming a run that began with `earlier`."""
    found = []
    for key, (old, new) in config.differences(earlier).items():
        moved = model_may_move and key in _MODEL_PATHS and old and new
        if not (moved or _may_change(key)):
            found.append(f"{key}: was {old!r}, is now {new!r}")
    return found


def given_keys(config: Config) -> frozenset[str]:
    """The dotted keys that the user set, by hand or by naming a preset."""
    keys = set()
    for key, _ in dotted_fields():
        path, _, name = key.rpartition(".")
        section = attrgetter(path)(config) if path else config
        if name in section.model_fields_set:
            keys.add(key)
    return frozenset(keys)


def keys_off_default(config: Config) -> frozenset[str]:
    """Stands in for `given_keys` where a run has not recorded them. Such a run had only the fields' own defaults."""
    return frozenset(key for key, field in dotted_fields() if attrgetter(key)(config) != field.default)


def with_earlier_defaults(config: Config, command: str, earlier: Config, given_earlier: frozenset[str]) -> Config:
    """A run goes on with the defaults that it began with, even if a release has changed them since.

    A key that was given earlier and has been removed is left alone, so that it shows as a conflict.
    """
    today = with_defaults(config, command)
    given = given_keys(config) | given_earlier
    for key, _ in dotted_fields():
        value = attrgetter(key)(earlier)
        if key not in given and not _may_change(key) and value != attrgetter(key)(today):
            config = _replaced(config, key, value)
    return config


def _replaced(section: AnySection, key: str, value: Any) -> AnySection:
    name, _, rest = key.partition(".")
    return section.model_copy(update={name: _replaced(getattr(section, name), rest, value) if rest else value})
