"""What the trainers ask of DDP, FSDP and DeepSpeed.

A `Strategy` wraps each model: one that only scores becomes a `Runner`, and one that trains becomes a `Learner`.
"""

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
from lightrft_like.strategies.placement import local_shard, memory_of, shard_like

log = logging.getLogger(__name__)
State = dict[str, Any]
# Bounds on the default micro-batch. Above the upper one, matrix products get no faster and ranks balance worse.
_MIN_TOKENS = 1024
_MAX_TOKENS = 16384
_HEAD_BYTES = 4 * 2**30  # for the output head's chunks of logits
_ACTIVATION_SHARE = 0.75  # of the memory that is left; the rest is for the backward pass and for fragmentation


def stored_name(name: str) -> str:
    """A parameter's name in checkpoints: the one that transformers gives it."""
    return name.removeprefix("backbone.model.")


class Strategy(ABC):
    is_sharded = False
    """If so, a pass through a model has collectives, and every rank must make the same number of passes."""

    def __init__(self, config: StrategyConfig, world: World, dtype: torch.dtype) -> None:
        self.config = config
        self.world = world
        self.dtype = dtype
        self.sequence: SequenceGroup | None = None
        if config.sequence_parallel > 1:
            self.sequence = SequenceGroup.of_neighbours(config.sequence_parallel)
        self._default_tokens = 8192 if world.device.type == "cuda" else 1536  # per micro-batch and rank

    @property
    @abstractmethod
    def layout(self) -> str:
        """Says how the optimizer state is divided among the ranks. 8-bit state resumes only under the same layout."""

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.world.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def token_budget(self, longest_prompt: int) -> int:
        """The most tokens in a micro-batch, which the ranks of a sequence-parallel group share."""
        ranks = self.config.sequence_parallel
        if self.config.max_tokens_per_batch:
            return self.config.max_tokens_per_batch * ranks
        default = self._default_tokens * ranks
        # Even the longest prompt leaves room for responses, or they could not share it.
        return max(default, longest_prompt + default // 2)

    def size_passes(self, learners: Iterable["Learner"]) -> None:
        """On a GPU, fits the default token budget to the memory that the models have left. All ranks call it."""
        if self.world.device.type == "cuda" and not self.config.max_tokens_per_batch:
            free, _ = memory_of(self.world.device)
            fits_here = min(learner.tokens_within(free) for learner in learners)
            self._default_tokens = min(self.world.gather(fits_here))
            log.info("A pass takes up to %d tokens, as the free memory allows.", self._default_tokens)

    @abstractmethod
    def learner(self, module: nn.Module, optim: OptimConfig) -> "Learner":
        """Wraps a model that trains. Only rank 0 needs real weights; the others may have meta tensors."""

    @abstractmethod
    def frozen(self, module: nn.Module) -> "Runner":
        """Wraps a model that only scores or samples."""


class Runner:
    """A model that is placed on the ranks. Calling it runs the forward pass, under autocast."""

    def __init__(self, module: Any, strategy: Strategy, root: Callable[..., Any] | None = None) -> None:
        """`root` is the `ShardedRoot` of a sharded model, or DeepSpeed's engine around that."""
        self.module = module
        self.strategy = strategy
        self.root = root
        self._by_name = {stored_name(name): parameter for name, parameter in module.named_parameters()}
        module.backbone.spread_over(strategy.sequence)

    def __call__(self, *args: Any) -> Any:
        if self.root is not None:
            return self.root(lambda: args)
        with self.strategy.autocast():
            return self.module(*args)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Put it around a series of calls. A model that is offloaded, or swapped in, is ready only inside it."""
        yield

    @contextmanager
    def unsharded(self, names: Collection[str] | None = None) -> Iterator[Any]:
        """Yields the model with whole weights (all, or those named), to use without collectives. All ranks enter."""
        yield self.module

    def assign(self, name: str, full: Tensor) -> None:
        """Sets a parameter that does not train, by its stored name."""
        parameter = self._by_name[name]
        local_shard(parameter).copy_(shard_like(parameter, full, self.strategy.world))


class Learner(Runner, ABC):
    """A model with its optimizer.

    Gradients are summed over micro-batches and ranks, never averaged, since the loss is already divided by the size
    of the whole update.
    """

    optimizer: torch.optim.Optimizer

    def __init__(self, module: Any, strategy: Strategy, config: OptimConfig, root: Callable[..., Any] | None) -> None:
        super().__init__(module, strategy, root)
        self.config = config
        self.parameters = {stored_name(name): p for name, p in module.named_parameters() if p.requires_grad}
        self.portable = config.optimizer == "adamw"  # whether its state loads under another layout

    def tokens_within(self, free: int) -> int:
        """The largest micro-batch that fits into `free` bytes."""
        backbone = self.module.backbone
        trained = sum(weight.numel() for weight in self.local_weights())
        gradient_bytes = 4 * trained
        if self.strategy.is_sharded:  # the embeddings and the head, gathered in bf16, with their fp32 gradients
            weight_bytes = 12 * backbone.text_config.vocab_size * backbone.text_config.hidden_size
        else:  # autocast's bf16 copy of the weights
            weight_bytes = 2 * trained
        activation_bytes = int(_ACTIVATION_SHARE * (free - gradient_bytes - weight_bytes - _HEAD_BYTES))
        tokens = activation_bytes // max(1, backbone.token_bytes)
        # Rounded coarsely, so that a small change in free memory seldom changes the micro-batches and their round-off.
        rounded = tokens // _MIN_TOKENS * _MIN_TOKENS
        return min(max(rounded, _MIN_TOKENS), _MAX_TOKENS)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self, rate: float) -> float:
        """Clips and applies the gradient, and returns its norm before clipping. If that is not finite, it skips."""
        self.strategy.world.stop.weights_changed = True
        self.module.backbone.prefills.clear()  # they were computed with the old weights
        optimizers.set_rate(self.optimizer, rate)
        return self._clip_and_step()

    @abstractmethod
    def _clip_and_step(self) -> float:
        """The back end's part of `step`."""

    @abstractmethod
    def tensors(self, moment: str | None = None, prefix: str = "") -> dict[str, Tensor]:
        """This rank's part of the fp32 weights, or of one Adam moment, as torch.distributed.checkpoint takes it."""

    def full_tensors(self, tensors: dict[str, Tensor], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        """Takes this rank's parts, as `tensors` gives them, and yields each whole tensor in turn. All ranks call it."""
        for name, part in tensors.items():
            on_device = part.to(self.strategy.world.device)
            yield name, on_device.full_tensor() if isinstance(on_device, DTensor) else on_device

    def state(self) -> State:
        """This rank's part of a checkpoint: the weights, the number of updates and the optimizer's state."""
        state: State = {"model": self.tensors(), "updates": optimizers.count_updates(self.optimizer)}
        if self.portable:
            return state | {moment: self.tensors(moment) for moment in optimizers.MOMENTS}
        # 8-bit state is quantised in blocks, so it is stored as each rank holds it.
        owner = self.strategy.world.rank if self.strategy.is_sharded else 0
        return state | {f"adamw_8bit_{owner}": dict(optimizers.raw_state(self.optimizer))}

    def load_state(self, read: Callable[[State], None]) -> None:
        """`read` fills the tensors of a state in place."""
        state = self.state()
        read(state)
        optimizers.set_updates(self.optimizer, int(state["updates"]))

    def local_weights(self) -> list[Tensor]:
        """The tensors on this rank from which the next forward pass takes the trained weights."""
        return [local_shard(parameter) for parameter in self.parameters.values()]


class InitialWeights(Runner):
    """The reference under LoRA: the actor itself, with its adapter as it was at the start swapped in.

    Switching the adapter off instead would give the base model, which is wrong when a run continues an adapter.
    """

    def __init__(self, actor: Learner) -> None:
        super().__init__(actor.module, actor.strategy, actor.root)
        self._actor = actor
        # The adapter that is not in the model: the initial one, or inside `active` the trained one.
        self._swapped_out = [weight.clone() for weight in actor.local_weights()]

    @contextmanager
    def active(self) -> Iterator[None]:
        self._swap()
        try:
            with attribute_set(self.module.backbone, "prefills", {}):  # the kept prefills are the actor's
                yield
        finally:
            self._swap()

    def assign(self, name: str, full: Tensor) -> None:
        index = list(self._actor.parameters).index(name)
        self._swapped_out[index].copy_(shard_like(self._actor.parameters[name], full, self.strategy.world))

    def _swap(self) -> None:
        for index, weight in enumerate(self._actor.local_weights()):
            incoming = self._swapped_out[index]
            self._swapped_out[index] = weight.clone()
            # Through `.data`, since autograd would refuse a kept prefill whose saved weight it saw being changed.
            weight.data.copy_(incoming)
