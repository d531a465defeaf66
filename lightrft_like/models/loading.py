"""Hub id or folder -> Actor, Critic."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from lightrft_like.config import ModelConfig
from lightrft_like.data.pretrained import Pretrained, loading
from lightrft_like.data.types import Prompt
from lightrft_like.errors import UserError
from lightrft_like.models.actor import Actor, Critic
from lightrft_like.models.backbone import Backbone
from lightrft_like.models.probe import choose_path, measure_head

log = logging.getLogger(__name__)


def load_actor(
    config: ModelConfig, pretrained: Pretrained, samples: Sequence[Prompt], device: torch.device, role: str = "actor"
) -> Actor:
    """`samples` are prompts with media for the probe."""
    backbone = Backbone(_load_model(config, pretrained).to(device), pretrained.multimodal)
    actor = Actor(backbone, measure_head(backbone, pretrained.vocabulary))
    log.info("The %s uses %s.", role, choose_path(actor, config.attention, pretrained.ordinary_ids, samples))
    if config.freeze_towers:
        backbone.freeze_towers()
    if config.gradient_checkpointing:
        backbone.checkpoint_layers()
    return actor


def load_critic(config: ModelConfig, pretrained: Pretrained, samples: Sequence[Prompt], device: torch.device) -> Critic:
    if config.critic_path:
        own = Pretrained(config.model_copy(update={"path": config.critic_path}), "model.critic_path")
        if own.tokenizer.get_vocab() != pretrained.tokenizer.get_vocab():
            raise UserError("model.critic_path: the critic reads the actor's ids, so it needs the same tokenizer")
        pretrained = own
    return Critic(load_actor(config, pretrained, samples, device, "critic").backbone)


def _load_model(config: ModelConfig, pretrained: Pretrained) -> Any:
    options: dict[str, Any] = {}
    if getattr(pretrained.config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA has no soft-cap, and transformers 5.17 drops it silently
    if hasattr(pretrained.config, "rescale_every"):
        options["rescale_every"] = 0  # in eval mode RWKV would divide its weights in place
    with loading(pretrained.key, pretrained.path):
        model, report = getattr(transformers, pretrained.model_class).from_pretrained(
            pretrained.path,
            dtype=torch.float32,
            trust_remote_code=config.trust_remote_code,
            output_loading_info=True,
            **options,
        )
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{pretrained.key}: '{pretrained.path}' lacks {len(missing)} weights, such as {missing[0]}")
    return model
