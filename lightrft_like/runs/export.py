"""A checkpoint -> a folder that `from_pretrained` loads. One process does it, whatever strategy saved it."""

from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch.nn import ModuleDict
from transformers import GenerationConfig

from lightrft_like.config import Config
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
from lightrft_like.runs.model_fingerprints import model_fingerprints, refuse_other_model
from lightrft_like.runs.results import is_made_from, publish_result, start_draft
from lightrft_like.runs.state import read_state


def export_checkpoint(
    checkpoint: Path, config: Config, command: str, part: str, model_dir: Path | None, adapter_dir: Path | None
) -> None:
    """`part` is "actor" or "ema". Weights that did not train come from `model.path`.

    The result is in fp32: rounding to bf16 would erase much of what small learning rates have changed.
    """
    pretrained, scalar = Pretrained(config.model), command == "reward"
    _check_base(checkpoint, config, pretrained)
    source = _source(checkpoint, config, part)
    if scalar:
        pretrained.keep_layers(config.reward_model.layer)
    model = read_model(config.model, pretrained, headless=scalar)
    pretrained.remember(model.generation_config, config.data.chat_template_kwargs)
    towers = Backbone(model, pretrained.multimodal).towers if config.model.freeze_towers else {}
    wrapper = add_adapter(model, config.model, towers) if config.model.uses_lora else None
    if scalar:
        model.score = make_head(model.get_output_embeddings().in_features, config.reward_model)
    heads = (
        make_heads(model, min(pretrained.vocabulary, model.get_output_embeddings().out_features))
        if command == "ilql"
        else ModuleDict()
    )
    read_weights(
        checkpoint, part, {name: p.detach() for owner in (model, heads) for name, p in owner.named_parameters()}
    )
    if wrapper and adapter_dir and _has_adapter(config, command):
        wrapper.save_pretrained(start_draft(adapter_dir))
        _finish(adapter_dir, pretrained, source)
    if model_dir:
        model = merge_adapter(wrapper) if wrapper else model
        if scalar or config.data.judge:  # as a reward, it is then shown its input as it was in training
            model.config.reward_input = config.data.model_dump(include=set(TRAINED_INPUT))
        # Many published generation settings fail the validation that saving applies; they are written as they came.
        generation = model.generation_config
        with attribute_set(model, "generation_config", GenerationConfig()):
            if scalar:
                save_scalar(model, pretrained, config.reward_model, start_draft(model_dir))
            else:
                model.save_pretrained(start_draft(model_dir))
        if heads:
            save_file(
                heads.state_dict(), files.partial(model_dir) / HEADS_FILE, {"guidance": str(config.ilql.guidance)}
            )
        generation.to_json_file(files.partial(model_dir) / "generation_config.json")
        _finish(model_dir, pretrained, source)


def is_exported(
    checkpoint: Path, config: Config, command: str, part: str, model_dir: Path, adapter_dir: Path | None
) -> bool:
    """Whether the folders already hold what `export_checkpoint` would write."""
    folders = [model_dir, adapter_dir] if adapter_dir and _has_adapter(config, command) else [model_dir]
    return all(is_made_from(folder, _source(checkpoint, config, part), checkpoint) for folder in folders)


def _has_adapter(config: Config, command: str) -> bool:
    return config.model.uses_lora and command not in ("reward", "ilql")  # an adapter alone would lack their heads


def _check_base(checkpoint: Path, config: Config, pretrained: Pretrained) -> None:
    without_critic = config.model.model_copy(update={"critic_path": None})  # an export has no use for it
    found = model_fingerprints(without_critic, pretrained)
    remedy = "restore the original, or name a copy of the original model with `lightrft-like export --base`"
    refuse_other_model(found, pretrained, checkpoint, remedy)


def _source(checkpoint: Path, config: Config, part: str) -> dict[str, Any]:
    """All that a result depends on, and that may differ between two exports of one run."""
    state = read_state(checkpoint)
    return {"step": state["step"], "checksums": state.get("files"), "part": part, "guidance": config.ilql.guidance}


def _finish(folder: Path, pretrained: Pretrained, source: dict[str, Any]) -> None:
    pretrained.processor.save_pretrained(files.partial(folder))
    publish_result(folder, source)
