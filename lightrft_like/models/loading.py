"""Hub id or folder -> model. Rank 0 reads the weights and probes them; the others build empty models."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import nn

from lightrft_like.config import ModelConfig, RewardModelConfig
from lightrft_like.data.pretrained import Pretrained, loading
from lightrft_like.data.types import Prompt
from lightrft_like.distributed import World
from lightrft_like.errors import UserError, import_extra
from lightrft_like.kernels.types import HeadShape
from lightrft_like.models.actor import Actor, Critic
from lightrft_like.models.backbone import Backbone, Path, output_layer_prefix
from lightrft_like.models.freezing import freeze_towers, train_only_top_layers
from lightrft_like.models.fused import fuse
from lightrft_like.models.gradient_checkpointing import checkpoint_layers
from lightrft_like.models.lora import add_adapter, check_head, check_vocabulary
from lightrft_like.models.probe import choose_path, measure_head, measure_token_bytes
from lightrft_like.models.scalar import ScalarModel, stored_head
from lightrft_like.models.seq2seq import Seq2SeqBackbone
from lightrft_like.peft_internals import base_layer
from lightrft_like.transformers_internals import model_from_config

log = logging.getLogger(__name__)


class ModelLoader:
    def __init__(self, config: ModelConfig, pretrained: Pretrained, samples: Sequence[Prompt], world: World) -> None:
        """`samples` are prompts with media, for the probe."""
        self.config = config
        self.pretrained = pretrained
        self.samples = samples
        self.world = world
        # By model path, so that the actor, the reference and the critic are measured only once.
        self._probed: dict[str, tuple[HeadShape, Path]] = {}
        self._token_bytes: dict[str, int] = {}

    def actor(self, dtype: torch.dtype = torch.float32) -> Actor:
        """Its weights are in fp32. `dtype` is what it will compute in."""
        return self._load(self.pretrained, dtype)

    def critic(self, dtype: torch.dtype = torch.float32) -> Critic:
        pretrained = self.pretrained
        if self.config.critic_path:
            pretrained = Pretrained(
                self.config.model_copy(update={"path": self.config.critic_path}), "model.critic_path"
            )
            if pretrained.tokenizer.get_vocab() != self.pretrained.tokenizer.get_vocab():
                raise UserError("model.critic_path: the critic reads the actor's ids, so it needs the same tokenizer")
        return Critic(self._load(pretrained, dtype, headless=True).backbone, stored_head(pretrained, "last"))

    def scalar(self, settings: RewardModelConfig, dtype: torch.dtype = torch.float32) -> ScalarModel:
        """A reward model. It starts from the stored head if `model.path` is a reward model with these heads."""
        backbone = self._load(self.pretrained, dtype, headless=True).backbone
        return ScalarModel(backbone, settings, stored_head(self.pretrained, settings.pooling, settings.heads))

    def _load(self, pretrained: Pretrained, dtype: torch.dtype, headless: bool = False) -> Actor:
        """A `headless` model will get another head in place of its output layer."""
        config, world, path = self.config, self.world, pretrained.path
        with _all_cores(world):
            backbone = self._build(pretrained, headless)
            four_bit_layers = [module for module in backbone.modules() if type(module).__name__ == "Linear4bit"]
            for layer in four_bit_layers:
                layer.train()  # in eval mode, bitsandbytes repacks weights on some CPUs, and loses the backward pass
            if path not in self._probed:
                self._probed[path] = world.on_main(lambda: self._probe(backbone, pretrained))
        for layer in four_bit_layers:
            layer.compute_dtype = dtype  # type: ignore[assignment]  # the probe needed fp32
        head_shape, attention_path = self._probed[path]
        backbone.use_path(attention_path)
        fuse(backbone.model, world.device, dtype)
        if config.freeze_towers:
            freeze_towers(backbone)
        if config.train_layers:
            train_only_top_layers(backbone, config.train_layers)
        if world.device.type == "cuda":
            if path not in self._token_bytes:
                with _all_cores(world):
                    self._token_bytes[path] = world.on_main(lambda: measure_token_bytes(backbone, dtype))
            backbone.token_bytes = self._token_bytes[path]
        if config.gradient_checkpointing:
            checkpoint_layers(backbone)
        return Actor(backbone, head_shape)

    def _build(self, pretrained: Pretrained, headless: bool) -> Backbone:
        config = self.config
        # Other ranks get their weights from rank 0 later. Quantised weights cannot be sent, so each rank reads those.
        with_weights = self.world.is_main or config.load_in_4bit
        if with_weights:
            options = _four_bit_options(self.world.device) if config.load_in_4bit else {}
            model = read_model(config, pretrained, headless, **options)
        else:
            model = empty_model(config, pretrained)
        # Some constructors freeze a table that `from_pretrained` unfreezes. All ranks must agree on what trains.
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        backbone_class = Seq2SeqBackbone if pretrained.seq2seq else Backbone
        backbone = backbone_class(model, pretrained.multimodal)
        if config.uses_lora:
            self._adapt(backbone, with_weights, headless)
        return backbone

    def _adapt(self, backbone: Backbone, with_weights: bool, headless: bool) -> None:
        config, model = self.config, backbone.model
        if config.adapter and with_weights:
            check_vocabulary(model, config.adapter, self.pretrained.tokenizer)
        add_adapter(model, config, backbone.towers if config.freeze_towers else {}, with_weights, strict=True)
        if headless:  # its output layer never runs, so an adapter there would get no gradient
            model.set_output_embeddings(base_layer(model.get_output_embeddings()))
        check_head(model)
        model.eval()

    def _probe(self, backbone: Backbone, pretrained: Pretrained) -> tuple[HeadShape, Path]:
        device = self.world.device
        # The probe runs on the GPU if the fp32 weights take less than half of its free memory.
        if device.type == "cuda" and 4 * backbone.model.num_parameters() < torch.cuda.mem_get_info(device)[0] / 2:
            backbone.to(device)
        actor = Actor(backbone, measure_head(backbone, pretrained.vocabulary))
        path = choose_path(actor, self.config.attention, pretrained.ordinary_ids, self.samples)
        log.info("%s runs on %s.", pretrained.path, path)
        return actor.shape, backbone.path


def read_model(config: ModelConfig, pretrained: Pretrained, headless: bool = False, **options: Any) -> Any:
    """A `headless` model may come from a reward model's folder, which has no output layer."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # hides its table of unused weights; missing ones are checked below
    try:
        with loading(pretrained.key, pretrained.path):
            model, report = getattr(transformers, pretrained.model_class).from_pretrained(
                pretrained.path,
                config=_copied_config(pretrained),
                dtype=torch.float32,
                trust_remote_code=config.trust_remote_code,
                output_loading_info=True,
                **_attention_options(pretrained) | options,
            )
    finally:
        transformers.logging.set_verbosity(verbosity)
    missing = sorted(report["missing_keys"])
    if headless:
        missing = [name for name in missing if not name.startswith(output_layer_prefix(model))]
    if missing:
        raise UserError(f"{pretrained.key}: '{pretrained.path}' lacks {len(missing)} weights, such as {missing[0]}")
    return model


def _copied_config(pretrained: Pretrained) -> Any:
    """Each model gets a copy of the transformers configuration, since we switch its attention."""
    settings = type(pretrained.config).from_dict(pretrained.config.to_dict())
    settings.name_or_path = pretrained.path
    if hasattr(settings, "rescale_every"):
        settings.rescale_every = 0  # in eval mode, RWKV would divide its weights in place
    return settings


def empty_model(config: ModelConfig, pretrained: Pretrained) -> Any:
    """Parameters on the meta device; buffers and other tensors are real."""
    settings = _copied_config(pretrained)
    model_class = getattr(transformers, pretrained.model_class)
    options = {"dtype": torch.float32, **_attention_options(pretrained)}
    # Initialising weights draws random numbers, which rank 0 does not draw when it reads them.
    with nn.modules.module.register_module_parameter_registration_hook(_to_meta), torch.random.fork_rng([]):
        return model_from_config(model_class, settings, config.trust_remote_code, **options)


def _to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
    return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def _attention_options(pretrained: Pretrained) -> dict[str, Any]:
    """SDPA has no soft-cap, and transformers 5.17 drops it silently."""
    capped = getattr(pretrained.config.get_text_config(), "attn_logit_softcapping", None)
    return {"attn_implementation": "eager"} if capped else {}


def _four_bit_options(device: torch.device) -> dict[str, Any]:
    import_extra("bitsandbytes", "model.load_in_4bit", "quantize")
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32
    )
    return {"quantization_config": settings, "device_map": {"": device}}


@contextmanager
def _all_cores(world: World) -> Iterator[None]:
    """torchrun gives each rank one thread, but while rank 0 reads and probes a large model the others only wait."""
    before = torch.get_num_threads()
    if world.is_main and world.device.type == "cuda":
        torch.set_num_threads(os.cpu_count() or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
