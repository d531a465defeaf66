"""Every use of a name that is not part of SGLang's documented API. tests/test_library_internals.py checks each.

Only the host process calls these. `engine` is an `sglang.Engine`.
"""

import asyncio
from typing import Any


def supported_architectures() -> set[str]:
    """No public call says which models SGLang implements."""
    from sglang.srt.models.registry import ModelRegistry

    return set(ModelRegistry.get_supported_archs())


def event_loop(engine: Any) -> asyncio.AbstractEventLoop:
    """The engine's blocking methods run this loop, so our own requests have to run on it too."""
    return engine.loop


async def generate(engine: Any, request: dict[str, Any]) -> dict[str, Any]:
    """`Engine.async_generate` cannot return the prompt's final ids, which are compared with the trainer's."""
    from sglang.srt.managers.io_struct import GenerateReqInput

    inputs = GenerateReqInput(**request, return_logprob=True, return_prompt_token_ids=True)
    return await anext(engine.tokenizer_manager.generate_request(inputs, None))


def update_weights(engine: Any, payloads: list[bytes]) -> Any:
    """Takes one serialised list of tensors for each tensor-parallel rank, which is already on that rank's device.

    `Engine.update_weights_from_tensor` takes such payloads only in the format "flattened_bucket", which ours is not.
    """
    from sglang.srt.managers.io_struct import UpdateWeightsFromTensorReqInput

    update = UpdateWeightsFromTensorReqInput(serialized_named_tensors=payloads, flush_cache=False)
    return event_loop(engine).run_until_complete(engine.tokenizer_manager.update_weights_from_tensor(update, None))


def flush_cache_when_idle(engine: Any) -> Any:
    """`Engine.flush_cache` cannot wait, and the last request may still count as running just after its answer."""
    return event_loop(engine).run_until_complete(engine.tokenizer_manager.flush_cache(timeout_s=60))
