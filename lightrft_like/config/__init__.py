"""Typed, frozen configuration. Nothing here imports torch, so mistakes are reported at once."""

from lightrft_like.config.algorithm import AlgorithmConfig
from lightrft_like.config.loading import ConfigLike, dotted_fields, load_config
from lightrft_like.config.root import Config
from lightrft_like.config.sections import (
    DataConfig,
    MediaConfig,
    ModelConfig,
    OptimConfig,
    RewardConfig,
    RolloutConfig,
    RunConfig,
    Source,
    StrategyConfig,
)

__all__ = [
    "AlgorithmConfig",
    "Config",
    "ConfigLike",
    "DataConfig",
    "MediaConfig",
    "ModelConfig",
    "OptimConfig",
    "RewardConfig",
    "RolloutConfig",
    "RunConfig",
    "Source",
    "StrategyConfig",
    "dotted_fields",
    "load_config",
]
