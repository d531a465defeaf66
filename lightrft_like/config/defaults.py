"""Defaults that depend on the command, the preset or the model. docs/defaults.md gives the reasons for them.

A default never joins `model_fields_set`, which goes on saying what the user chose. So the defaults can be applied
again when more is known, such as the model's context.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from lightrft_like.config.base import Section
from lightrft_like.config.commands import TRAINER_CONFIGS, Rates, TrainerConfig, for_command
from lightrft_like.config.root import Config

AnyConfig = TypeVar("AnyConfig", bound=Config)

CRITIC_RATES = Rates(full=1e-5, lora=1e-4)
RESPONSE_TOKENS = 1024
SEVERAL_UPDATES = 4

# These differ from `ppo` only where the policy ratio is not 1, and in a step's first update it is exactly 1.
_OFF_POLICY_LOSSES = ("gspo", "gmpo", "cispo", "cpgd")
_DEPENDENT_KEYS = (
    "optim.learning_rate",
    "optim.critic_learning_rate",
    "optim.updates_per_step",
    "rollout.max_new_tokens",
)


def with_defaults(config: Config, command: str, context: int | None = None) -> TrainerConfig:
    """Fill in the keys that the user left open. `context` is the model's, in tokens, once it is known."""
    config = for_command(config, command)
    sections = dict(config)
    sections["optim"] = _filled(config.optim, _optim_defaults(config))
    if config.generates:
        sections["rollout"] = _filled(config.rollout, {"max_new_tokens": response_limit(config, context)})
    return config.model_construct(set(config.model_fields_set), **sections)


def response_limit(config: Config, context: int | None) -> int:
    """rollout.max_new_tokens if the user set it. Otherwise as much of the default as the context has room for."""
    if "max_new_tokens" in config.rollout.model_fields_set:
        return config.rollout.max_new_tokens
    if context is None:
        return RESPONSE_TOKENS
    prompt_tokens = config.data.max_prompt_tokens
    room = context - prompt_tokens if prompt_tokens else context // 2
    return max(1, min(RESPONSE_TOKENS, room))


def keeping_defaults(config: AnyConfig, earlier: Config) -> AnyConfig:
    """For going on with what `earlier` began: its values stand in for the defaults, which a release may change."""
    for key in _DEPENDENT_KEYS:
        section_name, name = key.split(".")
        section = getattr(config, section_name)
        earlier_section = getattr(earlier, section_name)
        if name in earlier_section.model_fields_set - section.model_fields_set:
            kept = section.model_copy(update={name: getattr(earlier_section, name)})
            config = config.model_copy(update={section_name: kept})
    return config


def outdated_optim_defaults(stored: Config, changed: Config) -> set[str]:
    """The fields of `optim` that hold a default of `stored`, and whose default is another one in `changed`.

    A stored configuration does not name its command, so a default of any command counts.
    """
    outdated = set()
    for command in TRAINER_CONFIGS:
        old_defaults = _optim_defaults(for_command(stored, command))
        new_defaults = _optim_defaults(for_command(changed, command))
        for name in old_defaults | new_defaults:
            unused = type(stored.optim).model_fields[name].default  # what is stored for a critic that is not there
            old_default = old_defaults.get(name, unused)
            if getattr(stored.optim, name) == old_default and old_default != new_defaults.get(name, unused):
                outdated.add(name)
    return outdated


def described_defaults(command: str | None = None) -> dict[str, str]:
    """These defaults in words, by dotted key: for one trainer's --help, or for all trainers."""
    if command:
        rates = str(TRAINER_CONFIGS[command].learning_rates)
    else:
        rates = "; ".join(f"{name}: {root.learning_rates}" for name, root in TRAINER_CONFIGS.items())
    return {
        "optim.learning_rate": rates,
        "optim.critic_learning_rate": str(CRITIC_RATES),
        "optim.updates_per_step": f"1, or {SEVERAL_UPDATES} for dapo, {', '.join(_OFF_POLICY_LOSSES)}",
        "rollout.max_new_tokens": f"{RESPONSE_TOKENS}, or less in a small context",
    }


def _optim_defaults(config: TrainerConfig) -> dict[str, Any]:
    defaults: dict[str, Any] = {"learning_rate": _rate(config.learning_rates, config)}
    if config.is_online:
        defaults["updates_per_step"] = _updates_per_step(config)
        if config.algorithm.has_critic:
            defaults["critic_learning_rate"] = _rate(CRITIC_RATES, config)
    return defaults


def _rate(rates: Rates, config: Config) -> float:
    return rates.lora if config.model.uses_lora else rates.full


def _updates_per_step(config: Config) -> int:
    # DAPO has the loss of `ppo`, but its higher upper clip is part of what defines it.
    needs_several = config.algorithm.name == "dapo" or config.algorithm.loss in _OFF_POLICY_LOSSES
    if not needs_several or config.optim.epochs_per_step > 1:
        return 1
    return min(SEVERAL_UPDATES, config.rollout.prompts_per_step * config.rollout.group_size)


def _filled(section: Section, defaults: Mapping[str, Any]) -> Section:
    chosen = set(section.model_fields_set)
    values = dict(section) | {name: value for name, value in defaults.items() if name not in chosen}
    return section.model_construct(chosen, **values)
