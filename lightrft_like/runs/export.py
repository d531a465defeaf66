"""model/: a folder that `from_pretrained` loads."""

import shutil
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from lightrft_like.data.pretrained import Pretrained
from lightrft_like.models.hooks import attribute_set
from lightrft_like.runs import files


def save_model(model: Any, pretrained: Pretrained, folder: Path) -> None:
    """In fp32: rounding to bf16 would erase much of what small learning rates have changed."""
    staging = files.partial(folder)
    shutil.rmtree(staging, ignore_errors=True)
    # Many published generation settings fail the validation that saving applies, so they are written as they came.
    generation = model.generation_config
    with attribute_set(model, "generation_config", GenerationConfig()):
        model.save_pretrained(staging)
    generation.to_json_file(staging / "generation_config.json")
    pretrained.processor.save_pretrained(staging)
    files.publish(folder)
