"""What all configuration sections have in common."""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict

from lightrft_like.config.secrets import WITH_SECRETS, hidden

EngineName = Literal["auto", "native", "vllm", "sglang"]


def listed(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def entries(key: str) -> BeforeValidator:
    """Accepts one entry or a list, each a mapping or just the value of its `key`."""
    return BeforeValidator(lambda value: [{key: v} if isinstance(v, str) else v for v in listed(value)])


class Section(BaseModel):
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

    def refuse_unused(self, names: Iterable[str], reason: str, defaults: dict[str, Any] | None = None) -> None:
        """A field that would be ignored must keep its default, so that no option silently does nothing."""
        for name in names:
            default = type(self).model_fields[name].get_default(call_default_factory=True)
            if getattr(self, name) not in (default, (defaults or {}).get(name, default)):
                raise ValueError(f"{name} has no effect {reason}")


def shareable(settings: Any) -> Any:
    """A tree of settings without those that may hold a password or a token, for what leaves the run's folder."""
    if isinstance(settings, dict):
        return {k: shareable(v) for k, v in settings.items() if str(k).split(".")[-1] not in ("url", "engine_options")}
    return list(map(shareable, settings)) if isinstance(settings, list) else hidden(settings)
