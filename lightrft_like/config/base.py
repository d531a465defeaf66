"""What all configuration sections have in common."""

from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    def refuse_unused(self, names: Iterable[str], reason: str, defaults: dict[str, Any] | None = None) -> None:
        """A field that would be ignored must keep its default, so that no option silently does nothing."""
        for name in names:
            default = type(self).model_fields[name].get_default(call_default_factory=True)
            if getattr(self, name) not in (default, (defaults or {}).get(name, default)):
                raise ValueError(f"{name} has no effect {reason}")
