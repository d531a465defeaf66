"""Makes the engine that `rollout.engine` names, and chooses one for `auto`."""

import inspect
import logging
import os
from collections.abc import Callable
from importlib.util import find_spec

from lightrft_like.config import RolloutConfig
from lightrft_like.config.importing import import_function, is_import_path
from lightrft_like.config.secrets import revealed
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.engines.base import Engine
from lightrft_like.engines.custom import CheckedEngine, SimpleEngine
from lightrft_like.engines.external import ExternalEngine
from lightrft_like.engines.native.engine import NativeEngine
from lightrft_like.engines.sglang.engine import SglangEngine
from lightrft_like.engines.vllm.engine import VllmEngine
from lightrft_like.errors import UserError, require_extra
from lightrft_like.strategies import Strategy

log = logging.getLogger(__name__)
_EXTERNAL: dict[str, type[ExternalEngine]] = {"vllm": VllmEngine, "sglang": SglangEngine}  # in order of preference


def make_engine(
    config: RolloutConfig, pretrained: Pretrained, strategy: Strategy, limit: int | None, quantised: bool = False
) -> Engine:
    """`limit` is the most tokens that a prompt has. `quantised` says that the trainer holds the weights in 4 bits."""
    world = strategy.world
    name, reason = config.engine, ""
    if name == "auto":
        name, reason = world.on_main(lambda: choose_engine(config, pretrained, world.device.type, quantised))
    log.info("Engine %s%s.", name, f", because {reason}" if reason else "")
    if config.memory_fraction and world.device.type != "cuda":
        raise UserError("rollout.memory_fraction has no effect without a GPU; set rollout.cache_gb")

    if name == "native":
        if config.tensor_parallel > 1:
            raise UserError(f"rollout.tensor_parallel has no effect on `native`, which was chosen because {reason}")
        return NativeEngine(config, pretrained, strategy)
    engine_class = _import_engine_class(name) if is_import_path(name) else _EXTERNAL[name]
    if issubclass(engine_class, ExternalEngine):
        _check_external_engine(engine_class, config, pretrained)
        return engine_class(config, pretrained, strategy, limit)
    return _make_custom_engine(engine_class, config, pretrained, strategy)


def choose_engine(config: RolloutConfig, pretrained: Pretrained, device: str, quantised: bool) -> tuple[str, str]:
    """The engine that `auto` stands for, and why."""
    if device != "cuda":
        return "native", "there is no GPU"
    if quantised:
        return "native", "only it samples from the 4-bit weights themselves"
    architecture = (pretrained.whole_config.architectures or [""])[0]
    reasons = []
    for name, engine_class in _EXTERNAL.items():
        if find_spec(name) is None:
            reasons.append(f"{name} is not installed")
        elif limitation := engine_class.limitation(config, pretrained):
            reasons.append(limitation)
        elif engine_class.has_architecture(architecture):
            return name, f"it is installed and has {architecture}"
        else:
            reasons.append(f"{name} does not have {architecture}")
    return "native", " and ".join(reasons)


def _check_external_engine(engine_class: type[ExternalEngine], config: RolloutConfig, pretrained: Pretrained) -> None:
    require_extra(engine_class.name, "rollout.engine", engine_class.name)
    node_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if node_ranks % config.tensor_parallel:
        raise UserError(
            f"rollout.tensor_parallel: {config.tensor_parallel} does not divide a node's {node_ranks} rank(s)"
        )
    if limitation := engine_class.limitation(config, pretrained):
        raise UserError(f"rollout.engine: {limitation}; use another engine")


def _import_engine_class(name: str) -> type[Engine]:
    engine_class = import_function(name, "rollout.engine")
    if not (isinstance(engine_class, type) and issubclass(engine_class, Engine)):
        raise UserError(
            f"rollout.engine: '{name}' is not an Engine; derive it from lightrft_like.engines.SimpleEngine or Engine"
        )
    if inspect.isabstract(engine_class):
        missing = ", ".join(sorted(engine_class.__abstractmethods__))
        raise UserError(f"rollout.engine: '{name}' lacks the method(s) {missing}")
    return engine_class


def _make_custom_engine(
    engine_class: type[Engine], config: RolloutConfig, pretrained: Pretrained, strategy: Strategy
) -> Engine:
    name = engine_class.__name__
    unused = ["tensor_parallel"]
    if not issubclass(engine_class, NativeEngine):
        unused += ["memory_fraction", "cache_gb"]
    try:
        config.refuse_unused(unused, f"on {name}, which takes its settings from rollout.engine_options")
    except ValueError as error:
        raise UserError(f"rollout.{error}") from None

    arguments = (config, pretrained, strategy)
    options = revealed(config.engine_options, "rollout.engine_options")
    try:
        inspect.signature(engine_class).bind(*arguments, **options)
    except TypeError as error:
        raise UserError(
            f"rollout.engine: {name} cannot be called as {name}(config, pretrained, strategy, "
            f"**rollout.engine_options): {error}"
        ) from None
    constructor: Callable[..., Engine] = engine_class
    engine = constructor(*arguments, **options)
    if not isinstance(engine, SimpleEngine):
        return CheckedEngine(engine, config, pretrained)
    if not hasattr(engine, "_stop_rules"):
        raise UserError(f"rollout.engine: {name}.__init__ must call super().__init__(config, pretrained, strategy)")
    return engine
