"""The scalar reward model, and its folder: a transformers model with `score.weight` and no use for an output layer."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from lightrft_like.config import RewardModelConfig
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.models.backbone import Backbone
from lightrft_like.models.batching import MicroBatch, rollouts_of

_QUERIES = 4  # of attention pooling, per head


def make_head(width: int, settings: RewardModelConfig) -> nn.Linear:
    """A learned query with its keys is one linear map of a state, and so are values with a linear head after them.
    Attention pooling therefore needs just two numbers per token and query: a logit and a value."""
    head = nn.Linear(width, len(settings.heads) * (1 if settings.pooling == "last" else 2 * _QUERIES), bias=False)
    nn.init.normal_(head.weight, std=1 / (width + 1))  # the first scores are near 0, whatever the width
    return head


class ScalarModel(nn.Module):
    def __init__(self, backbone: Backbone, settings: RewardModelConfig, start: Tensor | None) -> None:
        super().__init__()
        self.backbone, self.settings = backbone, settings
        self.score = make_head(backbone.drop_head(), settings)
        if start is not None:
            self.score.weight.data.copy_(start)

    def forward(self, batch: MicroBatch) -> Tensor:
        """[rollouts, heads]. Each rollout marks only its last token, a spare one; a filler has no row."""
        pooled = self.settings.pooling == "attention"
        if pooled:
            batch = [
                replace(group, rollouts=[_all_marked(r, len(group.prompt.ids)) if r.ids else r for r in group.rollouts])
                for group in batch
            ]
        found = self.backbone(batch)
        with torch.autocast(found.states.device.type, enabled=False):
            outputs = found.whole(nn.functional.linear(found.states.float(), self.score.weight.float()))
        if not pooled:
            return outputs
        outputs = outputs.unflatten(1, (2, len(self.settings.heads), _QUERIES))
        parts = outputs.split([rollout.trained for rollout in rollouts_of(batch)])
        scores = [(part[:, 0].softmax(0) * part[:, 1]).sum((0, 2))[None] for part in parts if len(part)]
        return torch.cat(scores) if scores else outputs[:, 0, :, 0]


def _all_marked(rollout: Any, prompt_length: int) -> Any:
    return replace(rollout, mask=torch.ones(prompt_length + len(rollout.tail) - 1, dtype=torch.bool))


def stored_settings(config: Any) -> RewardModelConfig | None:
    """Of a model that `lightrft-like reward` has trained."""
    if pooling := getattr(config, "reward_pooling", None):
        return RewardModelConfig(heads=tuple(config.id2label.values()), pooling=pooling)
    return None


def stored_head(pretrained: Pretrained, pooling: str, heads: Sequence[str] | None = None) -> Tensor | None:
    """The head of one of our reward models, or of a one-output classifier, if it has this pooling and these heads."""
    config = pretrained.config
    if (ours := stored_settings(config)) is not None:
        fits = ours.pooling == pooling and heads in (None, ours.heads)
    else:
        classifier = (config.architectures or [""])[0].endswith("ForSequenceClassification")
        fits = classifier and pooling == "last" and config.num_labels == len(heads or "1") == 1
    if not fits:
        return None
    index = cached_file(pretrained.path, SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False)
    name = json.loads(Path(index).read_bytes())["weight_map"]["score.weight"] if index else SAFE_WEIGHTS_NAME
    with safe_open(cached_file(pretrained.path, name), "pt") as weights:
        return weights.get_tensor("score.weight").float()


def save_scalar(model: Any, pretrained: Pretrained, settings: RewardModelConfig, folder: Path) -> None:
    """A text model with last-token pooling is saved as the sequence classifier of its architecture."""
    config, output = model.config, model.get_output_embeddings()
    config.reward_pooling = settings.pooling
    config.id2label = dict(enumerate(settings.heads))
    config.label2id = {name: index for index, name in config.id2label.items()}
    head = next(name for name, part in model.named_modules() if part is output)
    model.save_pretrained(
        folder, state_dict={k: v for k, v in model.state_dict().items() if not k.startswith(f"{head}.")}
    )
    classifier = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(config.model_type)
    if classifier and settings.pooling == "last" and not pretrained.multimodal:
        # It reads the last token that is not padding, so padding must not be a token that ends a conversation.
        tokenizer = pretrained.tokenizer
        choices = [tokenizer.pad_token_id, *sorted(pretrained.control_ids)]
        config.pad_token_id = next((i for i in choices if i is not None and i not in pretrained.eos_ids), None)
        if config.pad_token_id is not None:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(config.pad_token_id)
        config.architectures = [classifier]
        config.save_pretrained(folder)
