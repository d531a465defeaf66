"""Typed, frozen configuration. Nothing here imports torch, so mistakes are reported at once."""

from lightrft_like.config.algorithm import AlgorithmConfig
from lightrft_like.config.data import DataConfig, MediaConfig, Source
from lightrft_like.config.loading import ConfigLike, dotted_fields, load_config
from lightrft_like.config.model import ModelConfig
from lightrft_like.config.optim import OptimConfig
from lightrft_like.config.preferences import DpoConfig, IlqlConfig, RewardModelConfig
from lightrft_like.config.rewards import RewardConfig, ServeConfig, ServerConfig
from lightrft_like.config.rollout import RolloutConfig
from lightrft_like.config.root import Config
from lightrft_like.config.run import RunConfig
from lightrft_like.config.strategy import StrategyConfig

__all__ = [
    "AlgorithmConfig",
    "Config",
    "ConfigLike",
    "DataConfig",
    "DpoConfig",
    "IlqlConfig",
    "MediaConfig",
    "ModelConfig",
    "OptimConfig",
    "RewardConfig",
    "RewardModelConfig",
    "RolloutConfig",
    "RunConfig",
    "ServeConfig",
    "ServerConfig",
    "Source",
    "StrategyConfig",
    "dotted_fields",
    "load_config",
]
