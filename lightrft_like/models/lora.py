"""LoRA through peft, which puts its layers into the stock model in place."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer
from transformers.pytorch_utils import Conv1D

from lightrft_like.config import ModelConfig
from lightrft_like.data.pretrained import loading
from lightrft_like.errors import UserError, import_extra
from lightrft_like.peft_internals import base_layer, has_lora, has_plain_lora, is_trained_copy, lora_factors
from lightrft_like.transformers_internals import optional_file

_ADDED_TOKENS_REMEDY = (
    "Merge it with peft into the resized model, save that with the adapter's tokenizer, and give the result as "
    "model.path"
)


def add_adapter(
    model: Any, config: ModelConfig, frozen: dict[str, nn.Module], with_weights: bool = True, strict: bool = False
) -> Any:
    """Adds an adapter to `model`, and returns peft's wrapper, which only saving and merging need.

    `frozen` are the towers to leave out. Without `with_weights`, a stored adapter's layers are built but not read.

    `strict` refuses a stored adapter whose keys do not all match. An export needs no such check, since the checkpoint
    replaces the adapter's weights.
    """
    peft = import_extra("peft", "model.lora_rank", "lora")
    if config.adapter:
        with loading("model.adapter", config.adapter):
            if with_weights:
                return _load_adapter(model, config.adapter, strict)
            settings = peft.PeftConfig.from_pretrained(config.adapter)
            settings.inference_mode = False
            return peft.get_peft_model(model, settings)
    skipped = {model.get_output_embeddings(), *(part for tower in frozen.values() for part in tower.modules())}
    projections = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module not in skipped
    }
    settings = peft.LoraConfig(
        r=config.lora_rank,
        lora_alpha=config.lora_alpha or 2 * config.lora_rank,
        target_modules=list(config.lora_targets or projections),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in projections.values()),
    )
    with loading("model.lora_targets", ", ".join(config.lora_targets)):
        return peft.get_peft_model(model, settings)


def _load_adapter(model: Any, path: str, strict: bool) -> Any:
    peft = import_extra("peft", "model.adapter", "lora")
    check = "error" if strict else "ignore"  # peft's default only warns, and leaves those adapters at zero
    try:
        return peft.PeftModel.from_pretrained(
            model, path, is_trainable=True, torch_device="cpu", strict_adapter_check=check
        )
    except (RuntimeError, KeyError, IndexError) as error:
        cause = " ".join(str(error).split())
        raise UserError(
            f"model.adapter: the weights of '{path}' do not fit model.path; was it trained on another model? "
            f"peft says: {cause:.300}"
        ) from error


def check_vocabulary(model: Any, path: str, tokenizer: Any) -> None:
    """Refuse the adapter at `path` if it has learnt tokens that the model and its `tokenizer` lack."""
    peft = import_extra("peft", "model.adapter", "lora")
    embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
    embedding_names = {name.rpartition(".")[2] for name, module in model.named_modules() if module in embeddings}
    rows, width = embeddings[0].weight.shape
    with loading("model.adapter", path):
        weights = peft.load_peft_weights(path, device="cpu")
        # The longer axis of each adapter tensor on the embeddings is either the vocabulary or the hidden size.
        sizes = {max(tensor.shape) for key, tensor in weights.items() if embedding_names & set(key.split("."))}
        if other_sizes := sizes - {rows, width}:
            raise UserError(
                f"model.adapter: '{path}' has embeddings for {max(other_sizes)} tokens, and model.path for {rows}, "
                f"as happens when tokens were added. {_ADDED_TOKENS_REMEDY}"
            )
        # Added tokens may also have taken spare rows of the table, which leaves its size as it was.
        if sizes and optional_file(path, "tokenizer_config.json"):
            adapter_vocabulary = AutoTokenizer.from_pretrained(path, trust_remote_code=False).get_vocab()
            if added := sorted(adapter_vocabulary.keys() - tokenizer.get_vocab().keys()):
                raise UserError(
                    f"model.adapter: '{path}' was trained with added tokens, such as {added[0]!r}, which the "
                    f"tokenizer of model.path lacks. {_ADDED_TOKENS_REMEDY}"
                )


def check_head(model: Any) -> None:
    """Log-probs come from the output layer's weights, not from its forward pass, so `head_operands` must know it."""
    head = model.get_output_embeddings()
    if not (base_layer(head) is head or has_plain_lora(head) or is_trained_copy(head)):
        raise UserError(
            "model.adapter: on the output layer, only plain LoRA and `modules_to_save` can be used. Merge this "
            "adapter with peft, and give the result as model.path"
        )


def head_operands(head: Any, states: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """The input, weight and bias of one linear map that gives `head(states)`, for `states` [tokens, hidden].

    LoRA's W x + s B A x is [W, B] [x, s A x]. Adding s B A to W instead would round most of it away in bf16.
    """
    if not has_lora(head):
        return states, head.weight, head.bias
    low_rank_states, lora_b = lora_factors(head, states)
    return torch.cat([states, low_rank_states], dim=1), torch.cat([head.weight, lora_b], dim=1), head.bias


def adapted_tied_layers(model: Any) -> list[nn.Module]:
    """Layers with an adapter whose weight is another layer's too, as in tied embeddings. The adapter unties them."""
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    adapted = [base_layer(module) for module in model.modules() if base_layer(module) is not module]
    return [layer for layer in adapted if uses[getattr(layer, "weight", None)] > 1]


def merge_adapter(wrapper: Any) -> Any:
    """Merging changes a weight in place, so a tied one is copied first, or the other layer would change too."""
    model = wrapper.get_base_model()
    for layer in adapted_tied_layers(model):
        layer.weight = nn.Parameter(layer.get_parameter("weight").detach().clone(), requires_grad=False)
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False
    return wrapper.merge_and_unload()
