"""Inference engines: token ids in, token ids and log-probs out.

- base.py has the interface, `Engine`, and factory.py chooses one.
- native/ is the built-in engine. vllm/ and sglang/ drive those libraries, and share external.py.
- custom.py is for a user's own engine.
- weight_sync.py sends the trainer's weights to an engine that has a model of its own.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightrft_like.engines.custom import Completion, Engine, Request, Rollout, SampleRequest, SimpleEngine

__all__ = ["Completion", "Engine", "Request", "Rollout", "SampleRequest", "SimpleEngine"]


def __getattr__(name: str) -> Any:
    """Imports on first use, so that importing this package, as SGLang's processes do, does not load the trainer."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from lightrft_like.engines import custom

    return getattr(custom, name)
