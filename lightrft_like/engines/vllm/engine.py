"""vLLM inside each rank's own process, on the trainer's process group (its `external_launcher` back end)."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightrft_like.config import RolloutConfig
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.types import Prompt
from lightrft_like.distributed import require_process_group
from lightrft_like.engines import weight_sync_check
from lightrft_like.engines.external import OFFLINE_ENVIRONMENT, EngineOutput, EngineRequest, ExternalEngine, MemoryTag
from lightrft_like.engines.vllm import internals
from lightrft_like.engines.weight_sync import NamedTensor
from lightrft_like.errors import TrainingError, UserError, first_line, import_extra

_STEPS_PER_CALL = 16  # engine steps between two checks for new requests and for signals


def _import_vllm() -> Any:
    os.environ.update(OFFLINE_ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    return import_extra("vllm", "rollout.engine", "vllm")


class VllmEngine(ExternalEngine):
    name = "vllm"
    llm: Any = None
    _running = False  # only one can run in a process, since vLLM's allocator and process groups are global

    @staticmethod
    def has_architecture(architecture: str) -> bool:
        return architecture in _import_vllm().ModelRegistry.get_supported_archs()

    @classmethod
    def limitation(cls, config: RolloutConfig, pretrained: Pretrained) -> str | None:
        if general := super().limitation(config, pretrained):
            return general
        if config.truncates and config.temperature != 1:
            return "under top_k or top_p, vllm gives the whole distribution's log-probs only at a temperature of 1"
        for temperature in (config.temperature, config.eval_temperature):
            if temperature != 0 and not 0.01 <= temperature <= 2:
                return "vllm samples only at temperatures from 0.01 to 2"
        return None

    def _start(self, folder: str, memory_fraction: float) -> None:
        if VllmEngine._running:
            raise UserError("vllm can run only once in a job; give the judge the engine native or sglang")
        options = self._engine_arguments(folder, memory_fraction)
        self.vllm = _import_vllm()
        require_process_group(self.world.device)
        try:
            with _process_state_restored(self.world.device):
                self.llm = self.vllm.LLM(**options)
        except (TypeError, ValueError) as error:
            reason = " ".join(str(error).split())[:500]
            raise UserError(f"rollout.engine: vllm does not start: {reason}") from error
        VllmEngine._running = True
        self.llm.init_weight_transfer_engine({"init_info": {}})

    def _engine_arguments(self, folder: str, memory_fraction: float) -> dict[str, Any]:
        config = self.config
        on_gpu = self.world.device.type == "cuda"
        fixed = {
            "model": folder,
            "load_format": "dummy",
            "dtype": self.dtype,
            "trust_remote_code": self.pretrained.trusted,
            "distributed_executor_backend": "external_launcher",
            "tensor_parallel_size": self.tp_group.size,
            "weight_transfer_config": {"backend": "inproc"},
            "generation_config": "vllm",
            # The trainer's log-probs come after the temperature, but before top-k and top-p. vLLM's processed ones come
            # after all three, and its raw ones before them, so top-k and top-p need a temperature of 1.
            "logprobs_mode": "raw_logprobs" if config.truncates else "processed_logprobs",
            "max_logprobs": config.first_token_top_k,
            "masked_token_ids": self.unused_ids or None,
            "max_model_len": self.max_model_len,
            "enable_sleep_mode": on_gpu,
            "kv_cache_memory_bytes": self._kv_cache_bytes(),
        }
        if on_gpu:
            fixed["gpu_memory_utilization"] = memory_fraction
        defaults = {"enable_prefix_caching": True, "enforce_eager": not on_gpu, "seed": 0}
        return self._merge_options(fixed, defaults)

    def close(self) -> None:
        if self.llm is not None:
            internals.shut_down(self.llm)
            self.llm = None
            VllmEngine._running = False
            gc.collect()
        super().close()

    def _wake(self, tag: MemoryTag) -> None:
        self.llm.wake_up(tags=[tag])

    def _sleep(self) -> None:
        self.llm.sleep(level=2)  # the weights are dropped, not copied to the host

    def _load_weights(self, weights: Iterator[NamedTensor], check: bool) -> list[str]:
        llm = self.llm
        if check:
            llm.apply_model(weight_sync_check.fill_with_nan)
        llm.start_weight_update()
        try:
            llm.update_weights({"update_info": {"weights": weights}})
        except (KeyError, ValueError) as error:
            raise TrainingError(f"vllm refuses the trainer's weights: {first_line(error)}") from error
        llm.finish_weight_update()
        llm.reset_encoder_cache()
        if not llm.reset_prefix_cache():
            raise TrainingError("vllm did not empty its prefix cache, which holds the last weights' keys and values")
        return llm.apply_model(weight_sync_check.parameters_with_nan)[0] if check else []

    def _step(self, requests: list[EngineRequest]) -> list[EngineOutput]:
        engine = self.llm.llm_engine
        for request in requests:
            engine.add_request(request.request_id, self._render(request.prompt), self._sampling_params(request))
        if not engine.has_unfinished_requests():
            raise TrainingError("vllm has lost a request")
        for _ in range(_STEPS_PER_CALL):
            finished = [output for output in engine.step() if output.finished]
            if finished:
                return [_engine_output(output) for output in finished]
        return []

    def _render(self, prompt: Prompt) -> Any:
        """A prompt with media goes with one placeholder per item, since vLLM would expand expanded ones again."""
        inputs: dict[str, Any] = {"prompt_token_ids": prompt.bare_ids or prompt.ids}
        media = dict(prompt.decoded)
        if media.get("video"):  # the trainer has already chosen the frames
            media["video"] = [(frames, metadata | {"do_sample_frames": False}) for frames, metadata in media["video"]]
        if media:
            inputs["multi_modal_data"] = media
        return internals.render_prompt(self.llm, inputs)

    def _sampling_params(self, request: EngineRequest) -> Any:
        config = self.config
        return self.vllm.SamplingParams(
            seed=request.seed,
            temperature=request.temperature,
            top_k=config.top_k,
            top_p=config.top_p,
            max_tokens=request.max_new_tokens,
            stop=list(config.stop),
            stop_token_ids=sorted(self.pretrained.eos_ids),
            detokenize=bool(config.stop),
            skip_special_tokens=False,
            logprobs=request.num_top_logprobs,
            output_kind=internals.final_output_only(),
        )


def _engine_output(output: Any) -> EngineOutput:
    (sample,) = output.outputs
    if sample.finish_reason not in ("stop", "length"):
        raise TrainingError(f"vllm ended a sample with '{sample.finish_reason}'")
    logprobs = [choices[token].logprob for choices, token in zip(sample.logprobs, sample.token_ids, strict=True)]
    top_logprobs = {token: choice.logprob for token, choice in sample.logprobs[0].items()}
    return EngineOutput(
        output.request_id, list(output.prompt_token_ids), list(sample.token_ids), logprobs, top_logprobs
    )


@contextmanager
def _process_state_restored(device: torch.device) -> Iterator[None]:
    """Starting vLLM reseeds torch, and changes its number of threads and the environment.

    This restores the random state, the threads and the variables that were set before. Of the variables that vLLM
    adds, it removes only those that would mislead the trainer or its child processes.
    """
    environment = dict(os.environ)
    threads = torch.get_num_threads()
    # vLLM's launcher reads these two, which only torchrun sets.
    os.environ.setdefault("RANK", "0")
    os.environ.setdefault("LOCAL_RANK", "0")
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        torch.set_num_threads(threads)
        for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "LD_PRELOAD", "OMP_NUM_THREADS"):
            os.environ.pop(name, None)
        os.environ.update(environment)
