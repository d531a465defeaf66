"""The scalar reward model. It is stored as a transformers model with `score.weight` in place of an output layer."""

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
from lightrft_like.data.types import Group
from lightrft_like.models.backbone import Backbone, output_layer_prefix
from lightrft_like.models.batching import MicroBatch, response_input_ids, rollouts_of
from lightrft_like.transformers_internals import optional_file

_QUERIES = 4  # of attention pooling, per head


def make_head(width: int, settings: RewardModelConfig) -> nn.Linear:
    """The linear layer on the hidden states, for either kind of pooling.

    Attention pooling needs just two numbers per token and query, a logit and a value: a learned query times a key
    projection is one linear map of the state, and so is a value projection with a linear head after it.
    """
    outputs_per_head = 1 if settings.pooling == "last" else 2 * _QUERIES
    head = nn.Linear(width, len(settings.heads) * outputs_per_head, bias=False)
    nn.init.normal_(head.weight, std=1 / (width + 1))  # the first scores are near 0, whatever the width
    return head


class ScalarModel(nn.Module):
    def __init__(self, backbone: Backbone, settings: RewardModelConfig, stored_weight: Tensor | None) -> None:
        super().__init__()
        self.backbone = backbone
        self.settings = settings
        self.score = make_head(backbone.drop_head(), settings)
        if stored_weight is not None:
            self.score.weight.data.copy_(stored_weight)

    def forward(self, batch: MicroBatch) -> Tensor:
        """Scores, [rollouts, heads], for rollouts made by `read_at_end`. A dummy group gets no row."""
        if self.settings.pooling != "attention":
            return self._per_token(batch)
        batch = [_with_all_tokens_read(group) for group in batch]
        outputs = self._per_token(batch).unflatten(1, (2, len(self.settings.heads), _QUERIES))
        scores = []
        for sample in outputs.split([rollout.num_trained_tokens for rollout in rollouts_of(batch)]):
            if len(sample):
                logits, values = sample[:, 0], sample[:, 1]  # each [tokens, heads, queries]
                scores.append((logits.softmax(0) * values).sum((0, 2)))
        # Without scores, the empty result must still be part of the autograd graph.
        return torch.stack(scores) if scores else outputs[:, 0, :, 0]

    def _per_token(self, batch: MicroBatch) -> Tensor:
        """[tokens that the masks select, outputs of the head], in fp32."""
        output = self.backbone(batch)
        with torch.autocast(output.states.device.type, enabled=False):
            return output.gather(nn.functional.linear(output.states.float(), self.score.weight.float()))


def _with_all_tokens_read(group: Group) -> Group:
    """The group with masks that select the state of every token, the prompt's too."""
    rollouts = []
    for rollout in group.rollouts:
        if rollout.ids:
            states = len(group.prompt.ids) + len(response_input_ids(rollout))
            rollout = replace(rollout, mask=torch.ones(states, dtype=torch.bool))
        rollouts.append(rollout)
    return replace(group, rollouts=rollouts)


def stored_settings(config: Any) -> RewardModelConfig | None:
    """The heads and pooling in a transformers configuration, if `lightrft-like reward` has trained that model."""
    if pooling := getattr(config, "reward_pooling", None):
        return RewardModelConfig(heads=tuple(config.id2label.values()), pooling=pooling)
    return None


def stored_head(pretrained: Pretrained, pooling: str, heads: Sequence[str] | None = None) -> Tensor | None:
    """The head of one of our reward models, or of a one-output classifier, if it has this pooling and these heads."""
    config = pretrained.config
    stored = stored_settings(config)
    if stored is not None:
        fits = stored.pooling == pooling and heads in (None, stored.heads)
    else:
        is_classifier = (config.architectures or [""])[0].endswith("ForSequenceClassification")
        wants_one_head = not heads or len(heads) == 1
        fits = is_classifier and pooling == "last" and config.num_labels == 1 and wants_one_head
    if not fits:
        return None
    index = optional_file(pretrained.path, SAFE_WEIGHTS_INDEX_NAME)
    name = json.loads(Path(index).read_bytes())["weight_map"]["score.weight"] if index else SAFE_WEIGHTS_NAME
    with safe_open(cached_file(pretrained.path, name), "pt") as weights:
        return weights.get_tensor("score.weight").float()


def save_scalar(model: Any, pretrained: Pretrained, settings: RewardModelConfig, folder: Path) -> None:
    """A text model with last-token pooling is saved as the sequence classifier of its architecture."""
    config = model.config
    config.reward_pooling = settings.pooling
    config.id2label = dict(enumerate(settings.heads))
    config.label2id = {name: index for index, name in config.id2label.items()}
    head_prefix = output_layer_prefix(model)
    weights = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith(head_prefix)}
    model.save_pretrained(folder, state_dict=weights)
    classifier = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(config.model_type)
    if classifier and settings.pooling == "last" and not pretrained.multimodal:
        # A classifier reads the last token that is not padding, so the padding token must not end a conversation.
        tokenizer = pretrained.tokenizer
        choices = [tokenizer.pad_token_id, *sorted(pretrained.control_ids)]
        config.pad_token_id = next((i for i in choices if i is not None and i not in pretrained.eos_ids), None)
        if config.pad_token_id is not None:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(config.pad_token_id)
        config.architectures = [classifier]
        config.save_pretrained(folder)
