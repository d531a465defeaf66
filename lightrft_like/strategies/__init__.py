"""How models, gradients and optimizer state are spread over the ranks."""

from lightrft_like.strategies.base import Learner, Runner, Strategy
from lightrft_like.strategies.choice import make_strategy

__all__ = ["Learner", "Runner", "Strategy", "make_strategy"]
