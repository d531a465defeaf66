"""Writes the run folders beside this file. They are what release 4aa4177 stored, so run it with that release:

    git worktree add ../release 4aa4177
    cd tests/released && PYTHONPATH=../../../release:../../../release/tests python write.py

Each job runs twice. The unbroken run gives expected/NAME.safetensors, and the run in runs/NAME stops after step 2.
No job sets a learning rate, a response limit or a number of updates, so each depends on that release's defaults.
"""

import os
import shutil
from pathlib import Path

import pytest
import tiny

from lightrft_like.cli import main
from lightrft_like.trainers.loop import Loop

COMMANDS = {"ppo_lora": "train", "replay": "train", "reward": "reward"}
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}


def stop_after_step_2(patch):
    step = Loop._step

    def interrupted_step(loop):
        if loop.state["step"] == 2:
            loop._save()
            raise KeyboardInterrupt
        step(loop)

    patch.setattr(Loop, "_step", interrupted_step)


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for folder in ("base", "runs", "expected"):
        shutil.rmtree(folder, ignore_errors=True)
    Path("expected").mkdir()
    tiny.save_text_model("base", num_attention_heads=2, num_key_value_heads=1, **SIZES)
    for name, command in COMMANDS.items():
        arguments = [command, "--config", f"{name}.yaml"]
        assert main(arguments) == 0
        shutil.move(f"runs/{name}/model/model.safetensors", f"expected/{name}.safetensors")
        shutil.rmtree(f"runs/{name}")
        with pytest.MonkeyPatch.context() as patch:
            stop_after_step_2(patch)
            assert main(arguments) == 130
        Path(f"runs/{name}/report.html").unlink()  # it is large, and every run writes it anew
