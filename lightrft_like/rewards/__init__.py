"""Reward functions, in TRL's calling convention. Importing this package does not import torch."""

from lightrft_like.rewards.loading import get

__all__ = ["get"]
