"""Every use of a name that is not part of vLLM's documented API. tests/test_library_internals.py checks each."""

from typing import Any

import torch.distributed as dist

from lightrft_like.models.hooks import attribute_set


def render_prompt(llm: Any, prompt: dict[str, Any]) -> Any:
    """Runs vLLM's processor on one prompt, for `LLMEngine.add_request`.

    The public `LLM.generate` returns only when all requests have finished, but an episode adds turns while others
    run. `LLM.enqueue` chooses its own request ids, but ours say which rank of a tensor-parallel group asked.
    """
    return llm.renderer.render_cmpl([prompt], llm.renderer.default_cmpl_tok_params)[0]


def final_output_only() -> Any:
    """The `output_kind` that reports a request once, at its end. vLLM's top level does not export the enum."""
    from vllm.sampling_params import RequestOutputKind

    return RequestOutputKind.FINAL_ONLY


def shut_down(llm: Any) -> None:
    """Frees the engine, but keeps the job's default process group, which vLLM would destroy along with its own.

    No public call shuts an in-process engine down and leaves that group alone.
    """
    destroy = dist.destroy_process_group

    def destroy_unless_default(group: Any = None) -> None:
        if group is not None:
            destroy(group)

    with attribute_set(dist, "destroy_process_group", destroy_unless_default):
        llm.llm_engine.engine_core.shutdown()
