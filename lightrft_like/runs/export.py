"""A checkpoint -> a folder that `from_pretrained` loads. One process does it, whatever strategy saved it."""

import shutil
from pathlib import Path

from transformers import GenerationConfig

from lightrft_like.config import ModelConfig
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.models.backbone import Backbone
from lightrft_like.models.hooks import attribute_set
from lightrft_like.models.loading import read_model
from lightrft_like.models.lora import add_adapter
from lightrft_like.runs import files
from lightrft_like.runs.checkpoints import read_weights


def export_checkpoint(
    checkpoint: Path, config: ModelConfig, part: str, model_dir: Path | None, adapter_dir: Path | None
) -> None:
    """`part` is "actor" or "ema". Weights that did not train come from `config.path`.

    The result is in fp32: rounding to bf16 would erase much of what small learning rates have changed.
    """
    pretrained = Pretrained(config)
    model = read_model(config, pretrained)
    towers = Backbone(model, pretrained.multimodal).towers if config.freeze_towers else {}
    wrapper = add_adapter(model, config, towers) if config.uses_lora else None
    read_weights(checkpoint, part, {name: parameter.detach() for name, parameter in model.named_parameters()})
    if wrapper and adapter_dir:
        wrapper.save_pretrained(_staging(adapter_dir))
        _finish(adapter_dir, pretrained)
    if model_dir:
        model = wrapper.merge_and_unload() if wrapper else model
        # Many published generation settings fail the validation that saving applies; they are written as they came.
        generation = model.generation_config
        with attribute_set(model, "generation_config", GenerationConfig()):
            model.save_pretrained(_staging(model_dir))
        generation.to_json_file(files.partial(model_dir) / "generation_config.json")
        _finish(model_dir, pretrained)


def _staging(folder: Path) -> Path:
    shutil.rmtree(files.partial(folder), ignore_errors=True)
    return files.partial(folder)


def _finish(folder: Path, pretrained: Pretrained) -> None:
    pretrained.processor.save_pretrained(files.partial(folder))
    files.publish(folder)
