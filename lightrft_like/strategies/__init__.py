"""How models, gradients and optimizer state are spread over the ranks.

base.py has the interface, and factory.py chooses among ddp.py, fsdp.py and zero.py (DeepSpeed).
"""

from lightrft_like.strategies.average import MovingAverage
from lightrft_like.strategies.base import InitialWeights, Learner, Runner, Strategy
from lightrft_like.strategies.factory import make_strategy
from lightrft_like.strategies.memory import Footprint

__all__ = ["Footprint", "InitialWeights", "Learner", "MovingAverage", "Runner", "Strategy", "make_strategy"]
