"""One pass through the frozen layers for the policy, the reference and the critic."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightrft_like.models.batching import MicroBatch, fed
from lightrft_like.models.hooks import forward_replaced


@contextmanager
def reused(trunk: Sequence[nn.Module], batch: MicroBatch, origin: str) -> Iterator[None]:
    """Within one pass over a shared row, take the trunk's states from the prompts, or leave them there for the next.

    They are kept per prompt and per response, since later passes may cut the step into other batches. The layers are
    still called, so a sharding back end runs the same collectives whether or not this rank has the states.
    """
    places: list[tuple[dict[Any, Any], Any, int]] = []
    for group in batch:
        places.append((group.prompt.tower_outputs, (origin, None), len(group.prompt.ids)))
        places += [(group.prompt.tower_outputs, (origin, rollout), len(fed(rollout))) for rollout in group.rollouts]
    known = all(key in store for store, key, _ in places)

    tracked: list[bool] = []  # whether the trunk's input asks for a gradient, as it does when the model is sharded

    def through(forward: Callable[..., Any], last: bool) -> Callable[..., Any]:
        @torch.no_grad()
        def call(states: Tensor, *args: Any, **kwargs: Any) -> Any:
            tracked.append(states.requires_grad)
            output = states.detach() if known else forward(states, *args, **kwargs)
            if not (last and isinstance(output, Tensor)):  # a layer that returns more passes other things up too
                return output
            if known:
                output = torch.cat([store[key] for store, key, _ in places], 1).to(states.device)
            else:
                parts = output.to("cpu", copy=True).split([size for *_, size in places], 1)
                for (store, key, _), part in zip(places, parts, strict=True):
                    store[key] = part
            # ZeRO-3 tells by the gradient of a layer's input that the layer's weights may be released.
            return output.requires_grad_(tracked[0])

        return call

    with ExitStack() as stack:
        for layer in trunk:
            stack.enter_context(forward_replaced(layer, through(layer.forward, layer is trunk[-1])))
        yield
