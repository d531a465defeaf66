"""Starting jobs under torchrun on loopback. Run as a script, this is the job: it trains each case of a file."""

import json
import math
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import tiny_media
import torch
import torch.distributed.checkpoint as dcp
from helpers import ROWS, low_ids, settings_for

import lightrft_like
from lightrft_like.runs.checkpoints import list_checkpoints

PAIRS = [{"prompt": f"{'so ' * n}well?", "chosen": "yes" + "!" * n, "rejected": "no" * (1 + n % 3)} for n in range(5)]
SCORED = [{"prompt": "?", "completion": text, "reward": float(text == "ok")} for text in ("no", "no", "ok", "no")]
DATA = {
    "scored": SCORED,
    "pairs": PAIRS,
    "picture-pairs": [
        {
            "prompt": "?",
            **{f"{side}_image": tiny_media.make_media("image", n + i) for i, side in enumerate(("chosen", "rejected"))},
        }
        for n in range(4)
    ],
    "text": ROWS,
    "audio": [{"prompt": "what?", "audio": tiny_media.make_media("audio", 0)}, ROWS[0]],
    # On two ranks, the first has an image and a video and the second has text; then the reverse; then neither.
    "media": [
        {
            "prompt": "<image>a<video>?",
            "image": tiny_media.make_media("image", 0),
            "video": tiny_media.make_media("video", 0),
            "answer": "12",
        },
        *ROWS[:2],
        {"prompt": "what?", "image": tiny_media.make_media("image", 1), "answer": "3"},
        *ROWS[2:4],
    ],
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def with_engines(environment=None):
    """Without a GPU, vLLM and SGLang get stand-ins for their kernels."""
    environment = dict(environment or os.environ)
    if not os.environ.get("TEST_ON_GPU"):
        folders = [str(Path(__file__).with_name("standins")), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    return environment


def environment_with(cpu_kernels):
    """Without the CPU kernels, a launched job runs the torch code that GPUs use."""
    return dict(os.environ) if cpu_kernels else os.environ | {"LIGHTRFT_CPU_KERNELS": "0"}


def start(ranks, *arguments, port=None, node=(0, 1), **options):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--node-rank={node[0]}"]
    command += [f"--nnodes={node[1]}", "--master-addr=127.0.0.1", f"--master-port={port or free_port()}"]
    options["env"] = with_engines(options.get("env"))
    return subprocess.Popen(
        [*command, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def finish(process, timeout=900):
    try:
        return process.communicate(timeout=timeout)[0]
    finally:
        process.kill()


def write_cases(folder, cases):
    """A case is the arguments of `train_case`."""
    path = Path(folder, "cases.json")
    path.write_text(json.dumps(cases, default=str))
    return path


def run_cases(ranks, folder, cases, cpu_kernels=True):
    process = start(ranks, __file__, write_cases(folder, cases), env=environment_with(cpu_kernels))
    output = finish(process)
    assert process.returncode == 0, output[-6000:]
    return output


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, finish(process)
        time.sleep(0.002)


def stored(folder, prefix=""):
    """The tensors of a run's latest checkpoint."""
    reader = dcp.FileSystemReader(list_checkpoints(Path(folder, "checkpoints"))[-1])
    entries = reader.read_metadata().state_dict_metadata.items()
    tensors = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype) for key, entry in entries if key.startswith(prefix)
    }
    dcp.load(tensors, storage_reader=reader, no_dist=True)
    return dict(sorted(tensors.items()))


def scripted(completion_ids, trainer_state, **_):
    """`low_ids`, with the mishap that MISHAP names happening on the last rank at step 2."""
    mishap, last = os.environ.get("MISHAP"), int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
    if mishap and trainer_state.global_step == 1:
        if mishap == "raise" and last:
            raise ZeroDivisionError("the cause")
        Path(os.environ.get("MARKER", os.devnull)).touch()
        time.sleep(600)
    return low_ids(completion_ids)


class Hallway:
    """An environment whose second observation is a picture, if the row has one."""

    def reset(self, seed, image=None):
        self.turn, self.picture = 0, image
        return f"Room {seed % 10}."

    def step(self, action):
        self.turn += 1
        return (
            ["On: ", self.picture] if self.picture and self.turn == 2 else "On.",
            len(set(action)) / 10,
            self.turn == 3,
        )


def train_case(path, folder, supervised=False, data="text", evaluate=False, poisoned=(), command=None, **overrides):
    """`poisoned` lists the updates in which the loss is NaN on the last rank, and on any that share its row."""
    from lightrft_like.trainers.updates import Updater

    command = command or ("sft" if supervised else None)
    settings, rows = settings_for(path, folder, bool(command), **overrides), DATA[data]
    if command:
        return getattr(lightrft_like, command)(settings, rows, rows[:5] if evaluate else None)
    figures, update, updates = Updater._actor_loss, Updater.update_actor, []

    def poison(self, *arguments):
        result = figures(self, *arguments)
        bad = len(updates) in poisoned and self.world.rank >= self.world.size - self.dispatcher.replica_size
        return result | {"loss": result["loss"] * (math.nan if bad else 1)}

    Updater._actor_loss, Updater.update_actor = poison, lambda *arguments: updates.append(1) or update(*arguments)
    try:
        return lightrft_like.train(
            settings, None if settings.rewards else [scripted], rows, rows[:5] if evaluate else None
        )
    finally:
        Updater._actor_loss, Updater.update_actor = figures, update


def main():
    for case in json.loads(Path(sys.argv[1]).read_text()):
        print("case", case["folder"], flush=True)
        train_case(**case)


if __name__ == "__main__":
    scripted.__module__ = "launch"  # a run records its rewards' names, and may resume in the test's own process
    main()
