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
    "strategy.",
    "run.",
    "rollout.engine",
    "rollout.tensor_parallel",
    "rollout.memory_fraction",
    "rollout.cache_gb",
    "rollout.max_logprob_gap",
    "model.attention",
    "model.gradient_checkpointing",
    "algorithm.max_refills",
    "ilql.guidance",
    "data.drop_invalid",
)
_FIXED_IN_RUN = ("run.seed", "run.init_from")
_RESUMABLE_IN_REWARDS = re.compile(r"rewards\.\d+\.(url|timeout_seconds|retries|concurrency|batch_size|engine)")
# These say where files are. If a checkpoint has fingerprints, then the files' content is compared instead.
_MODEL_PATHS = ("model.path", "model.critic_path", "model.adapter", "model.chat_template")


def may_change_on_resume(key: str) -> bool:
    if key in _FIXED_IN_RUN:
        return False
    return key.startswith(_RESUMABLE) or bool(_RESUMABLE_IN_REWARDS.fullmatch(key))


def conflicts(config: Config, earlier: Config, model_may_move: bool = False) -> list[str]:
    """The differences that rule out resuming a run that began with `earlier`."""
    messages = []
    for key, (old, new) in config.differences(earlier).items():
        model_moved = model_may_move and key in _MODEL_PATHS and old and new
        source_removed = key == "run.init_from" and new is None  # a branch that has started has no more use for it
        if not (may_change_on_resume(key) or model_moved or source_removed):
            messages.append(f"{key}: was {old!r}, is now {new!r}")
    return messages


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
        if key not in given and not may_change_on_resume(key) and value != attrgetter(key)(today):
            config = _replaced(config, key, value)
    return config


def with_source_defaults(config: Config, command: str, source: Config, given_in_source: frozenset[str]) -> Config:
    """A branch keeps its source's defaults too, except those that depend on a setting which it changes."""
    as_given = {}  # the source's sections, with the keys that its user left open marked as open again
    for name in ("optim", "rollout"):
        section = getattr(source, name)
        given_fields = {field for field in type(section).model_fields if f"{name}.{field}" in given_in_source}
        as_given[name] = section.model_construct(given_fields, **dict(section))
    today_for_source = with_defaults(source.model_copy(update=as_given), command)
    today_for_branch = with_defaults(config, command)

    given = given_keys(config) | given_in_source
    for key, _ in dotted_fields():
        value_in = attrgetter(key)
        default_is_shared = value_in(today_for_branch) == value_in(today_for_source)
        if key not in given and default_is_shared and value_in(source) != value_in(today_for_branch):
            config = _replaced(config, key, value_in(source))
    return config


def _replaced(section: AnySection, key: str, value: Any) -> AnySection:
    """A copy of the section with another value under the dotted key."""
    name, _, rest = key.partition(".")
    if rest:
        value = _replaced(getattr(section, name), rest, value)
    return section.model_copy(update={name: value})
