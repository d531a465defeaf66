"""SGLang. The first rank of each tensor-parallel group runs it in a host process (host.py), and calls it by a pipe."""

import io
import math
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import Pipe, current_process
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from lightrft_like.config import RolloutConfig
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.types import Prompt
from lightrft_like.engines.external import OFFLINE_ENVIRONMENT, EngineOutput, EngineRequest, ExternalEngine, MemoryTag
from lightrft_like.engines.weight_sync import NamedTensor, buckets
from lightrft_like.errors import TrainingError, UserError
from lightrft_like.strategies.placement import memory_of

_HOST_COMMAND = [sys.executable, "-m", "lightrft_like.engines.sglang.host"]
# Limits on the weights that go to SGLang in one call.
_BUCKET_BYTES = 2**29
_BUCKET_TENSORS = 256
# Hidden from SGLang, which starts a process group of its own.
_LAUNCHER_VARIABLES = ("TORCHELASTIC_", "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_")
_BANNED_TOKEN_BIAS = -1e4  # leaves a token no probability in fp32


class SglangEngine(ExternalEngine):
    name = "sglang"
    host: subprocess.Popen[bytes] | None = None

    @staticmethod
    def has_architecture(architecture: str) -> bool:
        command = [*_HOST_COMMAND, architecture]
        return subprocess.run(command, env=os.environ | OFFLINE_ENVIRONMENT, capture_output=True).returncode == 0

    @classmethod
    def limitation(cls, config: RolloutConfig, pretrained: Pretrained) -> str | None:
        if pretrained.config.model_type == "qwen2_audio":
            return "sglang lets Qwen2-Audio's encoder attend to a clip's padding, which makes it another model"
        return super().limitation(config, pretrained)

    def _start(self, folder: str, memory_fraction: float) -> None:
        options = self._engine_arguments(folder, memory_fraction)
        if self.tp_group.is_main:
            self._launch_host(folder)
        try:
            self._call_host("start", options, bytes(current_process().authkey), folder)
        except TrainingError as error:
            raise UserError(f"rollout.engine: {error}") from None

    def _engine_arguments(self, folder: str, memory_fraction: float) -> dict[str, Any]:
        device = self.world.device
        on_gpu = device.type == "cuda"
        free, total = memory_of(device)
        kv_cache_bytes = self._kv_cache_bytes()
        fixed = {
            "model_path": folder,
            "load_format": "dummy",
            "dtype": str(self.dtype).removeprefix("torch."),
            "trust_remote_code": self.pretrained.trusted,
            "device": device.type,
            "base_gpu_id": device.index or 0,
            "tp_size": self.tp_group.size,
            "host": "127.0.0.1",
            "context_length": self.max_model_len + 8,  # it keeps a few positions for itself
            "enable_memory_saver": on_gpu,
            "mem_fraction_static": min(0.95, memory_fraction * total / free),  # a share of the free memory
            "max_total_tokens": kv_cache_bytes // self._kv_bytes_per_token() if kv_cache_bytes else None,
        }
        defaults: dict[str, Any] = {"random_seed": 0, "grammar_backend": "none"}
        if not on_gpu:
            defaults |= {"attention_backend": "torch_native", "mm_attention_backend": "sdpa"}
            defaults |= {"sampling_backend": "pytorch", "disable_overlap_schedule": True}
        return self._merge_options(fixed, defaults)

    def _kv_bytes_per_token(self) -> int:
        """On one rank of the tensor-parallel group."""
        text = self.pretrained.config.get_text_config()
        kv_heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
        head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        heads_per_rank = math.ceil(kv_heads / self.tp_group.size)
        return 2 * text.num_hidden_layers * heads_per_rank * head_dim * self.dtype.itemsize

    def _launch_host(self, folder: str) -> None:
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHER_VARIABLES)}
        environment |= OFFLINE_ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "TMPDIR": folder}
        environment["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"] = "1"
        # Its schedulers would meet through a TCP store, which listens on every interface whatever `host` says.
        environment["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/store"
        self._pipe, host_end = Pipe()
        with host_end:
            # In its own session, Ctrl-C does not reach it. Its stdin closes when this process ends, however that is.
            self.host = subprocess.Popen(
                [*_HOST_COMMAND, str(host_end.fileno()), folder],
                stdin=subprocess.PIPE,
                pass_fds=[host_end.fileno()],
                env=environment,
                start_new_session=True,
            )

    def close(self) -> None:
        if self.host:
            with suppress(ProcessLookupError):
                os.killpg(self.host.pid, signal.SIGKILL)
            self.host.communicate()
            self._pipe.close()
            self.host = None
        super().close()

    def _call_host(self, method: str, *arguments: Any) -> Any:
        """Calls a method of `Host`. All ranks of the tensor-parallel group wait, and get its result or its error."""
        reply = None
        if self.host:
            try:
                # `Connection.send` would move every tensor to shared memory.
                self._pipe.send_bytes(pickle.dumps((method, arguments)))
                reply = self._pipe.recv()
            except (EOFError, OSError):
                reply = "it has crashed; its own error is above", None
        failure, result = self.tp_group.gather(reply)[0] or (None, None)
        if failure:
            raise TrainingError(f"sglang failed to {method.replace('_', ' ')}: {failure}")
        return result

    def _wake(self, tag: MemoryTag) -> None:
        self._call_host("wake", tag)

    def _sleep(self) -> None:
        self._call_host("sleep")

    def _load_weights(self, weights: Iterator[NamedTensor], check: bool) -> list[str]:
        self._call_host("begin_update", check)
        for bucket in buckets(weights, _BUCKET_BYTES, _BUCKET_TENSORS):
            # SGLang's scheduler on each device reads that rank's copy in place, so only handles go through the pipe.
            # The copies have to stay alive until the call returns.
            copies = [(name, tensor.clone()) for name, tensor in bucket]
            if self.world.device.type == "cuda":
                torch.cuda.synchronize()
            handles = bytes(ForkingPickler.dumps(copies))
            self._call_host("load_weights", self.tp_group.gather(handles))
        if self.world.device.type == "cuda":
            torch.cuda.ipc_collect()
        return self._call_host("end_update", check)

    def _prompt_to_send(self, prompt: Prompt) -> Prompt:
        if "video" in prompt.decoded:  # sent already processed, since SGLang would pick and scale frames differently
            return Prompt(prompt.ids, prompt.text, media=prompt.media)
        return super()._prompt_to_send(prompt)

    def _step(self, requests: list[EngineRequest]) -> list[EngineOutput]:
        outputs = self._call_host("sample", [self._generate_arguments(request) for request in requests])
        return [EngineOutput(*fields) for fields in outputs]

    def _generate_arguments(self, request: EngineRequest) -> dict[str, Any]:
        config = self.config
        prompt = request.prompt
        sampling_params = {
            "sampling_seed": request.seed,
            "temperature": request.temperature,
            "top_k": config.top_k or -1,
            "top_p": config.top_p,
            "max_new_tokens": request.max_new_tokens,
            "stop": list(config.stop),
            "stop_token_ids": sorted(self.pretrained.eos_ids),
            "skip_special_tokens": False,
            "logit_bias": {str(token): _BANNED_TOKEN_BIAS for token in self.unused_ids} or None,
        }
        arguments = {
            "rid": request.request_id,
            "top_logprobs_num": request.num_top_logprobs,
            "input_ids": prompt.bare_ids or prompt.ids,
            "sampling_params": sampling_params,
        }
        if prompt.media:
            # SGLang takes any processor output, also of a video, under this key.
            processed = {"format": "processor_output", "input_ids": torch.tensor([prompt.ids]), **prompt.media}
            return arguments | {"image_data": [processed]}
        clips = [_wav(*clip) for clip in prompt.decoded.get("audio", ())]
        return arguments | {"image_data": prompt.decoded.get("image"), "audio_data": clips or None}


def _wav(wave: Any, rate: int) -> bytes:
    """SGLang takes audio only as a file."""
    import soundfile  # comes with SGLang

    file = io.BytesIO()
    soundfile.write(file, wave, rate, "FLOAT", format="WAV")
    return file.getvalue()
