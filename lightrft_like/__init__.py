"""Reinforcement fine-tuning of language, vision-language and audio-language models."""

from lightrft_like import rewards
from lightrft_like.api import dpo, evaluate, generate, ilql, reward, sft, train
from lightrft_like.config import Config, load_config
from lightrft_like.errors import TrainingError, UserError

__version__ = "0.2.0"
__all__ = [
    "Config",
    "TrainingError",
    "UserError",
    "dpo",
    "evaluate",
    "generate",
    "ilql",
    "load_config",
    "reward",
    "rewards",
    "sft",
    "train",
]
