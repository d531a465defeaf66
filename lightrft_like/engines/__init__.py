"""Samplers: token ids in, token ids and log-probs out."""

from lightrft_like.engines.base import Engine, Request
from lightrft_like.engines.native import NativeEngine

__all__ = ["Engine", "NativeEngine", "Request"]
