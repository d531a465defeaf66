"""The process that owns an SGLang engine, and runs the calls that one rank sends through a pipe.

The rank cannot own it itself: SGLang kills its owner when a scheduler crashes, kills all its owner's children when it
shuts down, runs its owner's main script again, and replaces some of transformers' classes.
"""

import asyncio
import os
import shutil
import signal
import sys
import threading
from multiprocessing import current_process
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from lightrft_like.engines import weight_sync_check
from lightrft_like.engines.sglang import internals

# A custom weight loader is the only way to run code on the model in SGLang's scheduler processes.
_FILL_WITH_NAN = "lightrft_like.engines.sglang.host.fill_with_nan"
_REPORT_NAN = "lightrft_like.engines.sglang.host.report_nan"
_SAMPLE_SECONDS = 0.05  # how long `sample` runs before the rank can add requests or notice a signal


def fill_with_nan(model: Any, _weights: Any) -> None:
    weight_sync_check.fill_with_nan(model)


def report_nan(model: Any, _weights: Any) -> None:
    """A weight loader cannot return anything, so this leaves a file for `Host.end_update`."""
    names = weight_sync_check.parameters_with_nan(model)
    Path(os.environ["TMPDIR"], f"{os.getpid()}.missed").write_text("\n".join(names))


class Host:
    """The methods that `SglangEngine` calls."""

    def start(self, options: dict[str, Any], authkey: bytes, folder: str) -> None:
        from sglang.srt.entrypoints.engine import Engine

        current_process().authkey = authkey  # on a CPU, the schedulers need it to open the rank's shared tensors
        self.engine = Engine(**options, custom_weight_loader=[_FILL_WITH_NAN, _REPORT_NAN])
        self.folder = Path(folder)
        self.running: set[asyncio.Task[Any]] = set()

    def wake(self, tag: str) -> None:
        tags = ["weights"] if tag == "weights" else None  # None is all the rest: the KV cache and CUDA graphs
        _raise_if_failed(self.engine.resume_memory_occupation(tags))

    def sleep(self) -> None:
        _raise_if_failed(internals.flush_cache_when_idle(self.engine))
        _raise_if_failed(self.engine.release_memory_occupation())

    def begin_update(self, check: bool) -> None:
        _raise_if_failed(self.engine.begin_weight_update())
        if check:
            self._run_weight_loader(_FILL_WITH_NAN)

    def load_weights(self, payloads: list[bytes]) -> None:
        _raise_if_failed(internals.update_weights(self.engine, payloads))

    def end_update(self, check: bool) -> list[str]:
        """With `check`, returns the parameters that got no value. The caches were emptied in `sleep`."""
        missed = []
        if check:
            self._run_weight_loader(_REPORT_NAN)
            missed = [name for path in self.folder.glob("*.missed") for name in path.read_text().split()]
        _raise_if_failed(self.engine.end_weight_update())
        return missed

    def _run_weight_loader(self, name: str) -> None:
        _raise_if_failed(self.engine.update_weights_from_tensor([], name, flush_cache=False))

    def sample(self, requests: list[dict[str, Any]]) -> list[tuple[Any, ...]]:
        """Adds requests, runs briefly, and returns the fields of an `EngineOutput` for each finished request."""
        loop = internals.event_loop(self.engine)
        self.running |= {loop.create_task(self._generate(request)) for request in requests}
        done, self.running = loop.run_until_complete(asyncio.wait(self.running, timeout=_SAMPLE_SECONDS))
        return [task.result() for task in done]

    async def _generate(self, request: dict[str, Any]) -> tuple[Any, ...]:
        output = await internals.generate(self.engine, request)
        meta_info = output["meta_info"]
        if meta_info["finish_reason"]["type"] not in ("stop", "length"):
            raise RuntimeError(f"it ended a sample with {meta_info['finish_reason']}")
        logprobs, ids, _ = zip(*meta_info["output_token_logprobs"], strict=True)
        top_logprobs = {}
        if request["top_logprobs_num"]:
            top_logprobs = {token: logprob for logprob, token, _ in meta_info["output_top_logprobs"][0]}
        return request["rid"], list(output["prompt_token_ids"]), list(ids), list(logprobs), top_logprobs


def _raise_if_failed(result: Any) -> None:
    """SGLang returns its failures, either as (success, message) or as an object with `success`."""
    if isinstance(result, tuple):
        success, message = result[:2]
    else:
        success, message = getattr(result, "success", True), result
    if not success:
        raise RuntimeError(str(message))


def _exit_with_rank(folder: str) -> None:
    """Standard input closes when the rank ends, even by `kill -9`. SGLang's processes must not outlive it."""
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def serve(pipe: Connection, folder: str) -> None:
    """Answers each (method, arguments) with (error, result)."""
    threading.Thread(target=_exit_with_rank, args=[folder], daemon=True).start()
    host = Host()
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send((None, getattr(host, method)(*arguments)))
        except Exception as error:
            pipe.send((f"{type(error).__name__}: {error}", None))


if __name__ == "__main__":
    match sys.argv[1:]:
        case [descriptor, temporary_folder]:
            serve(Connection(int(descriptor)), temporary_folder)
        case [architecture]:
            sys.exit(0 if architecture in internals.supported_architectures() else 1)
