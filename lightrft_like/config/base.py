"""What all configuration sections have in common."""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict

from lightrft_like.config.secrets import WITH_SECRETS, hidden

EngineName = Literal["auto", "native", "vllm", "sglang"]


def listed(value: Any) -> Any:
    """Where a list is expected, one value may stand alone, and None is the empty list."""
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def entries(key: str) -> BeforeValidator:
    """Accepts one entry or a list, each a mapping or just the value of its `key`."""

    def as_mappings(value: Any) -> list[Any]:
        return [{key: entry} if isinstance(entry, str) else entry for entry in listed(value)]

    return BeforeValidator(as_mappings)


class Section(BaseModel):
    """A group of settings. A field's docstring is its text in --help and in the manual."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        hide_input_in_errors=True,  # it may hold a password
    )

    def dump_with_secrets(self, **options: Any) -> dict[str, Any]:
        """For loading the settings again. `model_dump` masks secrets, and is the one for files and messages."""
        return self.model_dump(mode="json", context=WITH_SECRETS, **options)

    def refuse_unused(self, names: Iterable[str], reason: str, preset: dict[str, Any] | None = None) -> None:
        """A field that would be ignored must keep its default or its preset's value, so that none is silently lost."""
        for name in names:
            default = type(self).model_fields[name].get_default(call_default_factory=True)
            preset_value = (preset or {}).get(name, default)
            if getattr(self, name) not in (default, preset_value):
                raise ValueError(f"{name} has no effect {reason}")


def shareable(settings: Any) -> Any:
    """A tree of settings without those that may hold a password or a token, for what leaves the run's folder."""
    if isinstance(settings, dict):
        return {
            key: shareable(value)
            for key, value in settings.items()
            if str(key).split(".")[-1] not in ("url", "engine_options")
        }
    if isinstance(settings, list):
        return [shareable(item) for item in settings]
    return hidden(settings)
