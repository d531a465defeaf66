"""vLLM in the trainer's own process, on its process group."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from lightrft_like.distributed import require_process_group
from lightrft_like.engines import audit as auditing
from lightrft_like.engines.external import QUIET, Draw, Drawn, ExternalEngine
from lightrft_like.engines.weight_sync import Named
from lightrft_like.errors import TrainingError, UserError, first_line, import_extra
from lightrft_like.models.hooks import attribute_set

_STEPS_PER_CALL = 16  # between two looks at the other ranks, and at signals


def _import_vllm() -> Any:
    os.environ.update(QUIET, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    return import_extra("vllm", "rollout.engine", "vllm")


class VllmEngine(ExternalEngine):
    name = "vllm"
    llm: Any = None
    _running = False  # its allocator and its process groups exist once per process

    @staticmethod
    def has(architecture: str) -> bool:
        return architecture in _import_vllm().ModelRegistry.get_supported_archs()

    def _start(self, folder: str, fraction: float) -> None:
        config, on_gpu = self.config, self.world.device.type == "cuda"
        fixed = {
            "model": folder,
            "load_format": "dummy",
            "dtype": self.dtype,
            "trust_remote_code": self.pretrained.trusted,
            "distributed_executor_backend": "external_launcher",
            "tensor_parallel_size": self.team.size,
            "weight_transfer_config": {"backend": "inproc"},
            "generation_config": "vllm",
            # Its processed log-probs come after top-k and top-p. The raw ones serve then, at a temperature of 1.
            "logprobs_mode": "raw_logprobs" if config.truncates else "processed_logprobs",
            "max_logprobs": config.first_token_top_k,
            "masked_token_ids": self.unused_ids or None,
            "max_model_len": self.length,
            "enable_sleep_mode": on_gpu,
            "kv_cache_memory_bytes": self._cache_bytes(),
            **({"gpu_memory_utilization": fraction} if on_gpu else {}),
        }
        defaults = {"enable_prefix_caching": True, "enforce_eager": not on_gpu, "seed": 0}
        if VllmEngine._running:
            raise UserError("vllm can run only once in a job; give the judge the engine native or sglang")
        options, self.vllm = self._options(fixed, defaults), _import_vllm()
        require_process_group(self.world.device)
        try:
            with _process_kept(self.world.device):
                self.llm = self.vllm.LLM(**options)
        except (TypeError, ValueError) as error:
            raise UserError(f"rollout.engine: vllm does not start: {' '.join(str(error).split())[:500]}") from error
        VllmEngine._running = True
        self.llm.init_weight_transfer_engine({"init_info": {}})

    def close(self) -> None:
        if self.llm is not None:
            destroy = dist.destroy_process_group  # it would destroy the job's own group along with those that it made
            with attribute_set(dist, "destroy_process_group", lambda group=None: group and destroy(group)):
                self.llm.llm_engine.engine_core.shutdown()
            self.llm, VllmEngine._running = None, False
            gc.collect()
        super().close()

    def _wake(self, part: str) -> None:
        self.llm.wake_up(tags=[part])

    def _sleep(self) -> None:
        self.llm.sleep(level=2)  # the weights are dropped, not copied to the host

    def _load(self, weights: Iterator[Named], audit: bool) -> list[str]:
        llm = self.llm
        if audit:
            llm.apply_model(auditing.spoil)
        llm.start_weight_update()
        try:
            llm.update_weights({"update_info": {"weights": weights}})
        except (KeyError, ValueError) as error:
            raise TrainingError(f"vllm refuses the trainer's weights: {first_line(error)}") from error
        llm.finish_weight_update()
        llm.reset_encoder_cache()
        if not llm.reset_prefix_cache():
            raise TrainingError("vllm did not empty its prefix cache, which holds the last weights' keys and values")
        return llm.apply_model(auditing.still_spoilt)[0] if audit else []

    def _work(self, draws: list[Draw]) -> list[Drawn]:
        engine = self.llm.llm_engine
        for draw in draws:
            engine.add_request(draw.key, self._prompt(draw), self._parameters(draw))
        if not engine.has_unfinished_requests():
            raise TrainingError("vllm has lost a request")
        for _ in range(_STEPS_PER_CALL):
            if finished := [output for output in engine.step() if output.finished]:
                return [_drawn(output) for output in finished]
        return []

    def _prompt(self, draw: Draw) -> Any:
        """Media goes with unexpanded ids, since vLLM would silently expand expanded ones again."""
        prompt: dict[str, Any] = {"prompt_token_ids": draw.prompt.bare_ids or draw.prompt.ids}
        if media := dict(draw.prompt.decoded):
            if videos := media.get("video"):
                media["video"] = [(frames, facts | {"do_sample_frames": False}) for frames, facts in videos]
            prompt["multi_modal_data"] = media
        return self.llm.renderer.render_cmpl([prompt], self.llm.renderer.default_cmpl_tok_params)[0]

    def _parameters(self, draw: Draw) -> Any:
        config = self.config
        return self.vllm.SamplingParams(
            seed=draw.seed,
            temperature=draw.temperature,
            top_k=config.top_k,
            top_p=config.top_p,
            max_tokens=draw.max_new_tokens,
            stop=list(config.stop),
            stop_token_ids=sorted(self.pretrained.eos_ids),
            detokenize=bool(config.stop),
            skip_special_tokens=False,
            logprobs=draw.alternatives,
            output_kind=self.vllm.sampling_params.RequestOutputKind.FINAL_ONLY,
        )


def _drawn(output: Any) -> Drawn:
    (sample,) = output.outputs
    if sample.finish_reason not in ("stop", "length"):
        raise TrainingError(f"vllm ended a sample with '{sample.finish_reason}'")
    logprobs = [choices[token].logprob for choices, token in zip(sample.logprobs, sample.token_ids, strict=True)]
    likeliest = {token: choice.logprob for token, choice in sample.logprobs[0].items()}
    return Drawn(output.request_id, list(output.prompt_token_ids), list(sample.token_ids), logprobs, likeliest)


@contextmanager
def _process_kept(device: torch.device) -> Iterator[None]:
    """Starting vLLM reseeds torch, and changes the threads and the environment. Its launcher wants torchrun's."""
    environment, threads = dict(os.environ), torch.get_num_threads()
    os.environ.update({"RANK": "0", "LOCAL_RANK": "0"} | environment)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        torch.set_num_threads(threads)
        for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "LD_PRELOAD", "OMP_NUM_THREADS"):
            os.environ.pop(name, None)
        os.environ.update(environment)
