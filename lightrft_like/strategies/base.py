"""The seam between the trainers and the ways of running a model on many ranks."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightrft_like.config import OptimConfig, StrategyConfig
from lightrft_like.distributed import SequenceGroup, World
from lightrft_like.models.hooks import attribute_set
from lightrft_like.strategies import optimizers
from lightrft_like.strategies.placement import local_of, memory_of, part_of

log = logging.getLogger(__name__)
State = dict[str, Any]
_FEWEST_TOKENS, _MOST_TOKENS = 1024, 16384  # beyond the second, products gain nothing and ranks balance worse
_HEAD_BYTES = 4 * 2**30  # its kept tiles, and the one at work
_USABLE = 0.75  # the rest is for the backward pass's own tensors, and for fragmentation


def stored_name(name: str) -> str:
    """A parameter's name in checkpoints: the one that transformers gives it."""
    return name.removeprefix("backbone.model.")


class Strategy(ABC):
    is_sharded = False  # whether every rank must make the same number of passes through a model
    lockstep = property(lambda self: self.is_sharded)  # ALIAS

    def __init__(self, config: StrategyConfig, world: World, dtype: torch.dtype) -> None:
        self.config, self.world, self.dtype = config, world, dtype
        self.sequence = SequenceGroup.of_neighbours(config.sequence_parallel) if config.sequence_parallel > 1 else None
        self._tokens = 8192 if world.device.type == "cuda" else 1536

    @property
    @abstractmethod
    def layout(self) -> str:
        """Names how optimizer state is divided among the ranks."""

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.world.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def token_budget(self, longest_prompt: int) -> int:
        """Tokens per row. The default leaves room for responses after any prompt, or none would be shared."""
        ranks = self.config.sequence_parallel
        default = self._tokens * ranks
        return (self.config.max_tokens_per_batch or 0) * ranks or max(default, longest_prompt + default // 2)

    def size_passes(self, learners: Iterable["Learner"]) -> None:
        """On a GPU, fit the default budget to the memory that the models have left. All ranks call it together."""
        if self.world.device.type == "cuda" and not self.config.max_tokens_per_batch:
            free = memory_of(self.world.device)[0]
            self._tokens = min(self.world.gather(min(learner.tokens_within(free) for learner in learners)))
            log.info("A pass takes up to %d tokens, as the free memory allows.", self._tokens)

    @abstractmethod
    def learner(self, module: nn.Module, optim: OptimConfig) -> "Learner":
        """Wrap a model that trains. Its weights need be real on rank 0 only."""

    @abstractmethod
    def frozen(self, module: nn.Module) -> "Runner":
        """Wrap a model that only scores."""


class Runner:
    def __init__(self, module: Any, strategy: Strategy, root: Callable[..., Any] | None = None) -> None:
        """`root` is the Shell of a sharded model, or what wraps that."""
        self.module, self.strategy, self.root = module, strategy, root
        self._by_name = {stored_name(name): parameter for name, parameter in module.named_parameters()}
        module.backbone.spread_over(strategy.sequence)

    def __call__(self, *args: Any) -> Any:
        if self.root is not None:
            return self.root(lambda: args)
        with self.strategy.autocast():
            return self.module(*args)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Surrounds a run of calls."""
        yield

    @contextmanager
    def unsharded(self, names: Collection[str] | None = None) -> Iterator[Any]:
        """The model with its current weights, or just those named, on this rank, for use without collectives."""
        yield self.module

    whole = property(lambda self: self.unsharded)  # ALIAS

    def assign(self, name: str, whole: Tensor) -> None:
        """Set a parameter that does not train, by its stored name."""
        parameter = self._by_name[name]
        local_of(parameter).copy_(part_of(parameter, whole, self.strategy.world))


class Learner(Runner, ABC):
    """A model with its optimizer. Gradients are summed over micro-batches and ranks, never averaged:
    the loss already carries the denominator of the whole update."""

    optimizer: torch.optim.Optimizer

    def __init__(self, module: Any, strategy: Strategy, config: OptimConfig, root: Callable[..., Any] | None) -> None:
        super().__init__(module, strategy, root)
        self.config = config
        self.parameters = {stored_name(name): p for name, p in module.named_parameters() if p.requires_grad}
        self.portable = config.optimizer == "adamw"

    def tokens_within(self, free: int) -> int:
        """In coarse steps, so that small changes in `free` seldom change a run's rounding."""
        backbone, trained = self.module.backbone, sum(weight.numel() for weight in self.local_weights())
        # Beside gradients, a pass holds autocast's copy of the weights, or else the gathered embeddings and head.
        table = backbone.text_config.vocab_size * backbone.text_config.hidden_size
        fixed = 4 * trained + (12 * table if self.strategy.is_sharded else 2 * trained) + _HEAD_BYTES
        tokens = int(_USABLE * (free - fixed)) // max(1, backbone.token_bytes)
        return min(max(1, tokens // _FEWEST_TOKENS) * _FEWEST_TOKENS, _MOST_TOKENS)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self, rate: float) -> float:
        """Clip and apply the gradient; return its norm before clipping. If that is not finite, nothing changes."""
        self.strategy.world.stop.weights_changed = True
        self.module.backbone.prefills.clear()
        optimizers.set_rate(self.optimizer, rate)
        return self._apply()

    @abstractmethod
    def _apply(self) -> float: ...

    @abstractmethod
    def tensors(self, moment: str | None = None, prefix: str = "") -> dict[str, Tensor]:
        """This rank's part of the fp32 weights, or of one Adam moment, as torch.distributed.checkpoint takes it."""

    def joined(self, tensors: dict[str, Tensor], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        """From all ranks' parts, as `tensors` gives them, each whole tensor in turn."""
        for name, part in tensors.items():
            moved = part.to(self.strategy.world.device)
            yield name, moved.full_tensor() if isinstance(moved, DTensor) else moved

    def state(self) -> State:
        state: State = {"model": self.tensors(), "updates": optimizers.count_updates(self.optimizer)}
        if self.portable:
            return state | {moment: self.tensors(moment) for moment in optimizers.MOMENTS}
        owner = self.strategy.world.rank if self.strategy.is_sharded else 0
        return state | {f"adamw_8bit_{owner}": dict(optimizers.raw_state(self.optimizer))}

    def load_state(self, read: Callable[[State], None]) -> None:
        """`read` fills the tensors of a state in place."""
        state = self.state()
        read(state)
        optimizers.set_updates(self.optimizer, int(state["updates"]))

    def local_weights(self) -> list[Tensor]:
        """The tensors on this rank from which the next forward pass takes the trained weights."""
        return [local_of(parameter) for parameter in self.parameters.values()]


class InitialWeights(Runner):
    """The reference under LoRA: the actor itself, with its adapter as it was at the start swapped in.

    Switching the adapter off instead would give the base model, which is wrong when a run continues an adapter.
    """

    def __init__(self, actor: Learner) -> None:
        super().__init__(actor.module, actor.strategy, actor.root)
        self._actor, self._aside = actor, [weight.clone() for weight in actor.local_weights()]

    @contextmanager
    def active(self) -> Iterator[None]:
        self._swap()
        try:
            with attribute_set(self.module.backbone, "prefills", {}):  # those came from the trained weights
                yield
        finally:
            self._swap()

    def assign(self, name: str, whole: Tensor) -> None:
        aside = self._aside[list(self._actor.parameters).index(name)]
        aside.copy_(part_of(self._actor.parameters[name], whole, self.strategy.world))

    def _swap(self) -> None:
        for index, weight in enumerate(self._actor.local_weights()):
            other, self._aside[index] = self._aside[index], weight.clone()
            weight.data.copy_(other)  # unseen by autograd, which may hold a prefill that saved this weight
