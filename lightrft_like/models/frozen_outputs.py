"""Running frozen towers and frozen lower layers once, for all passes of the policy, the reference and the critic.

Their outputs are cached in `Prompt.tower_outputs`, under the model's path: models loaded from the same path have the
same frozen parts.
"""

import copy
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightrft_like.data.types import Prompt
from lightrft_like.models.batching import MicroBatch, response_input_ids
from lightrft_like.models.hooks import forward_replaced


@contextmanager
def reusing_towers(towers: dict[str, nn.Module], prompt: Prompt, model_path: str) -> Iterator[None]:
    """For one forward pass on `prompt`: the towers return their cached outputs, or run and cache them."""
    calls = itertools.count()

    def cached(forward: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            key = model_path, next(calls)
            if key not in prompt.tower_outputs:
                prompt.tower_outputs[key] = forward(*args, **kwargs)
            return copy.copy(prompt.tower_outputs[key])  # callers overwrite fields of the output

        return call

    with ExitStack() as stack:
        for tower in towers.values():
            stack.enter_context(forward_replaced(tower, cached(tower.forward)))
        yield


class _Segment(NamedTuple):
    """A prompt or a response in the row, and where its hidden states are cached."""

    cache: dict[Any, Any]
    key: Hashable
    length: int


@contextmanager
def reusing_frozen_layers(layers: Sequence[nn.Module], batch: MicroBatch, model_path: str) -> Iterator[None]:
    """For one pass over a shared row: the last frozen layer returns its cached output, or all run and it is cached.

    States are cached per prompt and per response, since later passes may cut the step into other micro-batches. The
    layers are still called, so FSDP and ZeRO-3 run the same collectives whether or not this rank has the states.
    """
    segments = []
    for group in batch:
        cache = group.prompt.tower_outputs
        segments.append(_Segment(cache, (model_path, None), len(group.prompt.ids)))
        for rollout in group.rollouts:
            segments.append(_Segment(cache, (model_path, rollout), len(response_input_ids(rollout))))
    is_cached = all(segment.key in segment.cache for segment in segments)
    inputs_require_grad: list[bool] = []  # per layer; the first one's does when the model is sharded

    def cached(forward: Callable[..., Any], is_last: bool) -> Callable[..., Any]:
        @torch.no_grad()
        def call(states: Tensor, *args: Any, **kwargs: Any) -> Any:
            inputs_require_grad.append(states.requires_grad)
            output = states.detach() if is_cached else forward(states, *args, **kwargs)
            # A layer that returns a tuple passes more than its states upwards, so it is never cached.
            if not is_last or not isinstance(output, Tensor):
                return output
            if is_cached:
                output = torch.cat([segment.cache[segment.key] for segment in segments], 1).to(states.device)
            else:
                parts = output.to("cpu", copy=True).split([segment.length for segment in segments], 1)
                for segment, part in zip(segments, parts, strict=True):
                    segment.cache[segment.key] = part
            # ZeRO-3 tells by the gradient of a layer's input that the layer's weights may be released.
            return output.requires_grad_(inputs_require_grad[0])

        return call

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(forward_replaced(layer, cached(layer.forward, layer is layers[-1])))
        yield
