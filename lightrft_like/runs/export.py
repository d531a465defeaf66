"""A checkpoint -> a folder that `from_pretrained` loads. One process does it, whatever strategy saved it."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import GenerationConfig, modeling_utils

from lightrft_like.config.commands import TrainerConfig
from lightrft_like.config.rewards import TRAINED_INPUT
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.models.backbone import Backbone
from lightrft_like.models.hooks import attribute_set
from lightrft_like.models.ilql import HEADS_FILE, make_heads
from lightrft_like.models.loading import read_model
from lightrft_like.models.lora import add_adapter, merge_adapter
from lightrft_like.models.scalar import make_head, save_scalar
from lightrft_like.runs import files
from lightrft_like.runs.checkpoints import read_weights
from lightrft_like.runs.model_card import CARD_FILE, model_card
from lightrft_like.runs.model_fingerprints import model_fingerprints, refuse_other_model
from lightrft_like.runs.results import is_made_from, publish_result, start_draft
from lightrft_like.runs.state import read_state


def export_checkpoint(
    checkpoint: Path,
    config: TrainerConfig,
    part: str,
    model_dir: Path | None,
    adapter_dir: Path | None,
    dtype: torch.dtype = torch.float32,
) -> None:
    """`part` is "actor" or "ema". Weights that did not train come from `model.path`.

    The default is fp32, because rounding to bf16 erases much of what small learning rates have changed.
    """
    pretrained = Pretrained(config.model)
    _check_base(checkpoint, config, pretrained)
    model, peft_model, ilql_heads = _untrained_model(config, pretrained)
    parameters = [*model.named_parameters(), *ilql_heads.named_parameters()]
    read_weights(checkpoint, part, {name: parameter.detach() for name, parameter in parameters})

    def publish(folder: Path, is_adapter: bool) -> None:
        draft = files.draft_path(folder)
        pretrained.processor.save_pretrained(draft)
        files.write_text(draft / CARD_FILE, model_card(checkpoint, config, part, is_adapter))
        publish_result(folder, _source(checkpoint, config, part))

    if adapter_dir and config.exports_adapter:
        _cast(peft_model, dtype)
        peft_model.save_pretrained(start_draft(adapter_dir))
        publish(adapter_dir, is_adapter=True)
    if model_dir:
        if peft_model:
            model = merge_adapter(peft_model)
        _cast(model, dtype)  # after the merge, so that the sum is rounded only once
        draft = start_draft(model_dir)
        _save_model(model, config, pretrained, draft)
        if ilql_heads:
            _cast(ilql_heads, dtype)
            save_file(ilql_heads.state_dict(), draft / HEADS_FILE, {"guidance": str(config.ilql.guidance)})
        publish(model_dir, is_adapter=False)


def is_exported(checkpoint: Path, config: TrainerConfig, part: str, model_dir: Path, adapter_dir: Path | None) -> bool:
    """Whether the folders already hold what `export_checkpoint` would write."""
    folders = [model_dir, adapter_dir] if adapter_dir and config.exports_adapter else [model_dir]
    return all(is_made_from(folder, _source(checkpoint, config, part), checkpoint) for folder in folders)


def _check_base(checkpoint: Path, config: TrainerConfig, pretrained: Pretrained) -> None:
    without_critic = config.model.model_copy(update={"critic_path": None})  # an export has no use for it
    remedy = "restore the original, or name a copy of the original model with `lightrft-like export --base`"
    refuse_other_model(model_fingerprints(without_critic, pretrained), pretrained, checkpoint, remedy)


def _untrained_model(config: TrainerConfig, pretrained: Pretrained) -> tuple[Any, Any, nn.ModuleDict]:
    """The base model with the adapter and the head that it was trained with; peft's wrapper; and ILQL's heads."""
    is_scalar = config.head == "scalar"
    if is_scalar:
        pretrained.keep_layers(config.reward_model.layer)
    model = read_model(config.model, pretrained, headless=is_scalar)
    pretrained.remember(model.generation_config, config.data.chat_template_kwargs)

    peft_model = None
    if config.model.uses_lora:
        frozen_towers = Backbone(model, pretrained.multimodal).towers if config.model.freeze_towers else {}
        peft_model = add_adapter(model, config.model, frozen_towers)

    ilql_heads = nn.ModuleDict()
    if is_scalar:
        model.score = make_head(model.get_output_embeddings().in_features, config.reward_model)
    elif config.head == "q_and_v":
        ilql_heads = make_heads(model, min(pretrained.vocabulary, model.get_output_embeddings().out_features))
    return model, peft_model, ilql_heads


def _cast(model: nn.Module, dtype: torch.dtype) -> None:
    """Only the parameters. Buffers, such as a router's balancing bias, are small and may need their precision."""
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    for module in model.modules():
        if isinstance(module, modeling_utils.PreTrainedModel):  # a tower has its own section in config.json
            module.config.dtype = dtype


def _save_model(model: Any, config: TrainerConfig, pretrained: Pretrained, folder: Path) -> None:
    is_scalar = config.head == "scalar"
    if is_scalar or config.data.judge:  # as a reward, it is then shown its input as it was in training
        model.config.reward_input = config.data.model_dump(include=set(TRAINED_INPUT))
    generation_config = model.generation_config
    with (
        # Many published generation settings fail the validation that saving applies. They are written as they came.
        attribute_set(model, "generation_config", GenerationConfig()),
        # Nothing wraps this model. To look for a wrapper, accelerate imports DeepSpeed, which is slow and prints.
        attribute_set(modeling_utils, "unwrap_model", lambda model: model),
    ):
        if is_scalar:
            save_scalar(model, pretrained, config.reward_model, folder)
        else:
            model.save_pretrained(folder)
    generation_config.to_json_file(folder / "generation_config.json")


def _source(checkpoint: Path, config: TrainerConfig, part: str) -> dict[str, Any]:
    """All that a run's result depends on, and that may differ between two exports of one run."""
    state = read_state(checkpoint)
    return {"step": state["step"], "checksums": state.get("files"), "part": part, "guidance": config.ilql.guidance}
