"""SGLang, which the first rank of each team drives in a process of its own (host.py)."""

import io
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

from lightrft_like.data.types import Prompt
from lightrft_like.engines.external import QUIET, Draw, Drawn, ExternalEngine
from lightrft_like.engines.weight_sync import Named, buckets
from lightrft_like.errors import TrainingError, UserError
from lightrft_like.strategies.placement import memory_of

_HOST = [sys.executable, "-m", "lightrft_like.engines.sglang.host"]
_BUCKET_BYTES, _BUCKET_TENSORS = 2**29, 256
_LAUNCHER_VARIABLES = ("TORCHELASTIC_", "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_")
_NEVER = -1e4  # a bias that leaves a token no probability in fp32


class SglangEngine(ExternalEngine):
    name = "sglang"
    host: subprocess.Popen[bytes] | None = None

    @staticmethod
    def has(architecture: str) -> bool:
        return subprocess.run([*_HOST, architecture], env=os.environ | QUIET, capture_output=True).returncode == 0

    def _start(self, folder: str, fraction: float) -> None:
        device, on_gpu = self.world.device, self.world.device.type == "cuda"
        free, total = memory_of(device)
        fixed = {
            "model_path": folder,
            "load_format": "dummy",
            "dtype": str(self.dtype).removeprefix("torch."),
            "trust_remote_code": self.pretrained.trusted,
            "device": device.type,
            "base_gpu_id": device.index or 0,
            "tp_size": self.team.size,
            "host": "127.0.0.1",
            "context_length": self.length + 8,  # it keeps a few positions for itself
            "enable_memory_saver": on_gpu,
            "mem_fraction_static": min(0.95, fraction * total / free),  # of what is free
            "max_total_tokens": (size := self._cache_bytes()) and size // self._token_bytes(),
        }
        defaults: dict[str, Any] = {"random_seed": 0, "grammar_backend": "none"}
        if not on_gpu:
            defaults |= {"attention_backend": "torch_native", "mm_attention_backend": "sdpa"}
            defaults |= {"sampling_backend": "pytorch", "disable_overlap_schedule": True}
        options = self._options(fixed, defaults)
        if self.team.is_main:
            self._launch(folder)
        try:
            self._call("start", options, bytes(current_process().authkey), folder)
        except TrainingError as error:
            raise UserError(f"rollout.engine: {error}") from None

    def _token_bytes(self) -> int:
        text = self.pretrained.config.get_text_config()
        heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
        width = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        return 2 * text.num_hidden_layers * -(-heads // self.team.size) * width * self.dtype.itemsize

    def _launch(self, folder: str) -> None:
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHER_VARIABLES)}
        environment |= QUIET | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "TMPDIR": folder}
        environment["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"] = "1"
        # Its schedulers would meet through a TCP store, which listens on every interface whatever `host` says.
        environment["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/store"
        self._pipe, theirs = Pipe()
        with theirs:
            # In its own session, Ctrl-C does not reach it. Its stdin closes when this process ends, however that is.
            self.host = subprocess.Popen(
                [*_HOST, str(theirs.fileno()), folder],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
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

    def _call(self, method: str, *arguments: Any) -> Any:
        """All ranks of the team wait for the result."""
        reply = None
        if self.host:
            try:
                self._pipe.send_bytes(pickle.dumps((method, arguments)))  # `send` would share every tensor
                reply = self._pipe.recv()
            except (EOFError, OSError):
                reply = "it has crashed; its own error is above", None
        failure, result = self.team.gather(reply)[0] or (None, None)
        if failure:
            raise TrainingError(f"sglang failed to {method.replace('_', ' ')}: {failure}")
        return result

    def _wake(self, part: str) -> None:
        self._call("wake", part)

    def _sleep(self) -> None:
        self._call("sleep")

    def _load(self, weights: Iterator[Named], audit: bool) -> list[str]:
        self._call("begin_update", audit)
        for bucket in buckets(weights, _BUCKET_BYTES, _BUCKET_TENSORS):
            # Each rank lends its own copy to the scheduler on its device. Only handles pass through the pipe.
            lent = [(name, tensor.clone()) for name, tensor in bucket]
            if self.world.device.type == "cuda":
                torch.cuda.synchronize()
            self._call("load_weights", self.team.gather(bytes(ForkingPickler.dumps(lent))))
        if self.world.device.type == "cuda":
            torch.cuda.ipc_collect()
        return self._call("end_update", audit)

    def _portable(self, prompt: Prompt) -> Prompt:
        if "video" in prompt.decoded:  # SGLang would pick and scale frames by its own rules
            return Prompt(prompt.ids, prompt.text, media=prompt.media)
        return super()._portable(prompt)

    def _work(self, draws: list[Draw]) -> list[Drawn]:
        return [Drawn(*fields) for fields in self._call("sample", [self._request(draw) for draw in draws])]

    def _request(self, draw: Draw) -> dict[str, Any]:
        config, prompt = self.config, draw.prompt
        parameters = {
            "sampling_seed": draw.seed,
            "temperature": draw.temperature,
            "top_k": config.top_k or -1,
            "top_p": config.top_p,
            "max_new_tokens": draw.max_new_tokens,
            "stop": list(config.stop),
            "stop_token_ids": sorted(self.pretrained.eos_ids),
            "skip_special_tokens": False,
            "logit_bias": {str(token): _NEVER for token in self.unused_ids} or None,
        }
        request = {
            "rid": draw.key,
            "top_logprobs_num": draw.alternatives,
            "input_ids": prompt.bare_ids or prompt.ids,
            "sampling_params": parameters,
        }
        if prompt.media:
            outputs = {"format": "processor_output", "input_ids": torch.tensor([prompt.ids]), **prompt.media}
            return request | {"image_data": [outputs]}
        clips = [_wav(*clip) for clip in prompt.decoded.get("audio", ())]
        return request | {"image_data": prompt.decoded.get("image"), "audio_data": clips or None}


def _wav(wave: Any, rate: int) -> bytes:
    """SGLang takes audio only as a file."""
    import soundfile  # comes with SGLang

    soundfile.write(file := io.BytesIO(), wave, rate, "FLOAT", format="WAV")
    return file.getvalue()
