"""LoRA through peft, which puts its layers into the stock model in place."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from lightrft_like.config import ModelConfig
from lightrft_like.data.pretrained import loading
from lightrft_like.errors import import_extra


def add_adapter(model: Any, config: ModelConfig, frozen: dict[str, nn.Module], with_weights: bool = True) -> Any:
    """Returns peft's wrapper, which only saving and merging need. `frozen` are the towers to leave out."""
    peft = import_extra("peft", "model.lora_rank", "lora")
    if config.adapter:
        with loading("model.adapter", config.adapter):
            if with_weights:
                return peft.PeftModel.from_pretrained(model, config.adapter, is_trainable=True, torch_device="cpu")
            settings = peft.PeftConfig.from_pretrained(config.adapter)
            settings.inference_mode = False
            return peft.get_peft_model(model, settings)
    skipped = {model.get_output_embeddings(), *(part for tower in frozen.values() for part in tower.modules())}
    projections = {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D) and m not in skipped}
    settings = peft.LoraConfig(
        r=config.lora_rank,
        lora_alpha=config.lora_alpha or 2 * config.lora_rank,
        target_modules=list(config.lora_targets or projections),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in projections.values()),
    )
    with loading("model.lora_targets", ", ".join(config.lora_targets)):
        return peft.get_peft_model(model, settings)


def merge_adapter(wrapper: Any) -> Any:
    return wrapper.merge_and_unload()
