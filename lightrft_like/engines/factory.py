"""Which engine a job gets."""

import logging
import os
from importlib.util import find_spec

from lightrft_like.config import RolloutConfig
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.engines.base import Engine
from lightrft_like.engines.native.engine import NativeEngine
from lightrft_like.engines.sglang.engine import SglangEngine
from lightrft_like.engines.vllm import VllmEngine
from lightrft_like.errors import UserError, require_extra
from lightrft_like.strategies import Strategy

log = logging.getLogger(__name__)
_EXTERNAL: dict[str, type[VllmEngine | SglangEngine]] = {"vllm": VllmEngine, "sglang": SglangEngine}


def make_engine(
    config: RolloutConfig, pretrained: Pretrained, strategy: Strategy, limit: int | None, quantised: bool = False
) -> Engine:
    """`limit` is on a prompt's tokens; `quantised` says that the trainer holds the weights in 4 bits."""
    world, name, reason = strategy.world, str(config.engine), ""
    if name == "auto":
        name, reason = world.on_main(lambda: choose_engine(config, pretrained, world.device.type, quantised))
    log.info("Engine %s%s.", name, reason and f", because {reason}")
    if config.memory_fraction and world.device.type != "cuda":
        raise UserError("rollout.memory_fraction has no effect without a GPU; set rollout.cache_gb")
    if name == "native":
        if config.tensor_parallel > 1:
            raise UserError(f"rollout.tensor_parallel has no effect on `native`, which was chosen because {reason}")
        return NativeEngine(config, pretrained, strategy)
    require_extra(name, "rollout.engine", name)
    if (ranks := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) % config.tensor_parallel:
        raise UserError(f"rollout.tensor_parallel: {config.tensor_parallel} does not divide a node's {ranks} rank(s)")
    if obstacle := _obstacle(name, config, pretrained):
        raise UserError(f"rollout.engine: {obstacle}; use another engine")
    return _EXTERNAL[name](config, pretrained, strategy, limit)


def choose_engine(config: RolloutConfig, pretrained: Pretrained, device: str, quantised: bool) -> tuple[str, str]:
    """The engine that `auto` stands for, and why."""
    if device != "cuda":
        return "native", "there is no GPU"
    if quantised:
        return "native", "only it samples from the 4-bit weights themselves"
    architecture = (pretrained.whole_config.architectures or [""])[0]
    reasons = []
    for name, engine in _EXTERNAL.items():
        if find_spec(name) is None:
            reasons.append(f"{name} is not installed")
        elif obstacle := _obstacle(name, config, pretrained):
            reasons.append(obstacle)
        elif engine.has(architecture):
            return name, f"it is installed and has {architecture}"
        else:
            reasons.append(f"{name} does not have {architecture}")
    return "native", " and ".join(reasons)


def _obstacle(name: str, config: RolloutConfig, pretrained: Pretrained) -> str | None:
    if pretrained.seq2seq:
        return f"{name} does not sample from an encoder-decoder model"
    if name == "sglang" and pretrained.config.model_type == "qwen2_audio":
        return "sglang lets Qwen2-Audio's encoder attend to a clip's padding, which makes it another model"
    if name == "vllm" and config.truncates and config.temperature != 1:
        return "under top_k or top_p, vllm gives the whole distribution's log-probs only at a temperature of 1"
    if name == "vllm" and not all(t == 0 or 0.01 <= t <= 2 for t in (config.temperature, config.eval_temperature)):
        return "vllm samples only at temperatures from 0.01 to 2"
    return None
