"""Temporary changes to one object, which leave its class and its other instances as they are."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def attribute_set(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def forward_replaced(module: Any, forward: Callable[..., Any]) -> Iterator[None]:
    """Within the block, calling `module` runs its hooks and then `forward`."""
    before = module.__dict__.get("forward", _ABSENT)
    module.__dict__["forward"] = forward
    try:
        yield
    finally:
        # Leaving a bound method behind would tie the module into a cycle, and delay freeing its weights.
        del module.__dict__["forward"]
        if before is not _ABSENT:
            module.__dict__["forward"] = before
