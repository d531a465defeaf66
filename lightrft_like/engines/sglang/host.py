"""The process that owns an SGLang engine, and takes orders from one rank through a pipe.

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

from lightrft_like.engines import audit as auditing

_SPOIL, _REPORT = (f"lightrft_like.engines.sglang.host.{name}" for name in ("spoil", "report"))
_WAIT_SECONDS = 0.05


def spoil(model: Any, _: Any) -> None:
    """This and `report` run in the schedulers, as weight loaders."""
    auditing.spoil(model)


def report(model: Any, _: Any) -> None:
    """A loader has no way to answer, so it leaves a file."""
    Path(os.environ["TMPDIR"], f"{os.getpid()}.missed").write_text("\n".join(auditing.still_spoilt(model)))


class Host:
    def start(self, options: dict[str, Any], authkey: bytes, folder: str) -> None:
        from sglang.srt.entrypoints.engine import Engine
        from sglang.srt.managers import io_struct

        current_process().authkey = authkey  # the schedulers need it to take the rank's tensors on a CPU
        self.engine = Engine(**options, custom_weight_loader=[_SPOIL, _REPORT])
        self.manager, self.inputs, self.folder = self.engine.tokenizer_manager, io_struct, Path(folder)
        self.running: set[asyncio.Task[Any]] = set()

    def wake(self, part: str) -> None:
        _checked(self.engine.resume_memory_occupation(["weights"] if part == "weights" else None))

    def sleep(self) -> None:
        self._flush()  # this waits for the last request, which may still count as running
        _checked(self.engine.release_memory_occupation())

    def begin_update(self, audit: bool) -> None:
        _checked(self.engine.begin_weight_update())
        if audit:
            _checked(self.engine.update_weights_from_tensor([], _SPOIL, flush_cache=False))

    def load_weights(self, payloads: list[bytes]) -> None:
        update = self.inputs.UpdateWeightsFromTensorReqInput(serialized_named_tensors=payloads, flush_cache=False)
        _checked(self.engine.loop.run_until_complete(self.manager.update_weights_from_tensor(update, None)))

    def end_update(self, audit: bool) -> list[str]:
        """The prefix and encoder caches were emptied when the engine went to sleep."""
        if audit:
            _checked(self.engine.update_weights_from_tensor([], _REPORT, flush_cache=False))
        _checked(self.engine.end_weight_update())
        return [name for path in self.folder.glob("*.missed") for name in path.read_text().split()] if audit else []

    def sample(self, requests: list[dict[str, Any]]) -> list[tuple[Any, ...]]:
        loop = self.engine.loop
        self.running |= {loop.create_task(self._generate(request)) for request in requests}
        waiting = asyncio.wait(self.running, timeout=_WAIT_SECONDS)
        done, self.running = loop.run_until_complete(waiting)
        return [task.result() for task in done]

    async def _generate(self, request: dict[str, Any]) -> tuple[Any, ...]:
        wanted = self.inputs.GenerateReqInput(**request, return_logprob=True, return_prompt_token_ids=True)
        output = await anext(self.manager.generate_request(wanted, None))
        facts = output["meta_info"]
        if facts["finish_reason"]["type"] not in ("stop", "length"):
            raise RuntimeError(f"it ended a sample with {facts['finish_reason']}")
        logprobs, ids, _ = zip(*facts["output_token_logprobs"], strict=True)
        likeliest = facts["output_top_logprobs"][0] if request["top_logprobs_num"] else ()
        alternatives = {token: logprob for logprob, token, _ in likeliest}
        return request["rid"], list(output["prompt_token_ids"]), list(ids), list(logprobs), alternatives

    def _flush(self) -> None:
        _checked(self.engine.loop.run_until_complete(self.manager.flush_cache(timeout_s=60)))


def _checked(result: Any) -> None:
    """SGLang returns its failures: as a pair, or as an object."""
    success, message = result[:2] if isinstance(result, tuple) else (getattr(result, "success", True), result)
    if not success:
        raise RuntimeError(str(message))


def _end_with_rank(folder: str) -> None:
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def main(argument: str, folder: str | None = None) -> None:
    """Takes a pipe's descriptor and a folder; or an architecture, and its status says if SGLang has it."""
    if folder is None:
        from sglang.srt.models.registry import ModelRegistry

        sys.exit(argument not in ModelRegistry.get_supported_archs())
    threading.Thread(target=_end_with_rank, args=[folder], daemon=True).start()
    host, pipe = Host(), Connection(int(argument))
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send((None, getattr(host, method)(*arguments)))
        except Exception as error:
            pipe.send((f"{type(error).__name__}: {error}", None))


if __name__ == "__main__":
    main(*sys.argv[1:])
