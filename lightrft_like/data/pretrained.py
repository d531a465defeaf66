"""Everything about a pretrained model but its weights: enough to check the data before those load."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from lightrft_like.config import ModelConfig
from lightrft_like.config.base import listed
from lightrft_like.data.chat import ChatFormat
from lightrft_like.data.chat.template import with_defaults
from lightrft_like.data.types import MediaKind
from lightrft_like.errors import UserError, first_line, suggestion

_SEQ2SEQ = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
_PREPROCESSORS: dict[MediaKind, str] = {
    "image": "image_processor",
    "video": "video_processor",
    "audio": "feature_extractor",
}


@contextmanager
def loading(key: str, path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise UserError(f"{key}: cannot load '{path}': {first_line(error)}") from error


class Pretrained:
    def __init__(self, config: ModelConfig, key: str = "model.path") -> None:
        self.path = config.path
        self.key = key  # the setting that names it, for messages
        self.trusted = config.trust_remote_code
        trust = {"trust_remote_code": config.trust_remote_code}
        with loading(key, self.path):
            self.whole_config: Any = transformers.AutoConfig.from_pretrained(self.path, **trust)
            # Of an Omni model, only the part that writes is used.
            self.config: Any = getattr(self.whole_config, "thinker_config", self.whole_config)
            self.multimodal = bool({"vision_config", "audio_config", "encoder_config"} & set(self.config.sub_configs))
            loader: Any = transformers.AutoProcessor if self.multimodal else transformers.AutoTokenizer
            self.processor: Any = loader.from_pretrained(self.path, **config.processor_kwargs | trust)
        self.seq2seq = bool(self.config.is_encoder_decoder)
        if self.seq2seq and (self.multimodal or self.config.model_type not in _SEQ2SEQ):
            raise UserError(f"{key}: '{self.path}' is an encoder-decoder model that does not take text alone")
        self.tokenizer: Any = getattr(self.processor, "tokenizer", self.processor)
        self.preprocessors = {
            kind: part for kind, name in _PREPROCESSORS.items() if (part := getattr(self.processor, name, None))
        }
        self._check_settings(config.processor_kwargs)
        if config.chat_template:
            with loading("model.chat_template", config.chat_template):
                template = Path(config.chat_template).expanduser().read_text(encoding="utf-8-sig")
            self.processor.chat_template = self.tokenizer.chat_template = template

    def _check_settings(self, settings: dict[str, Any]) -> None:
        """Processors swallow arguments that they do not know."""
        parts = [self.processor, self.tokenizer, *self.preprocessors.values()]
        known = {name for part in parts for name in (*vars(part), *dir(type(part)))}
        for part in self.preprocessors.values():
            known |= set(getattr(getattr(part, "valid_kwargs", None), "__annotations__", ()))
        unknown = sorted(settings.keys() - known)
        if unknown:
            name = unknown[0]
            raise UserError(f"model.processor_kwargs.{name}: this model has no such setting.{suggestion(name, known)}")

    def keep_layers(self, count: int) -> None:
        """Have only the decoder's first layers loaded. A negative `count` is an index: -1 keeps all."""
        text = self.config.get_text_config()
        total = text.num_hidden_layers
        kept = count if count > 0 else total + 1 + count
        if not 0 < kept <= total:
            raise UserError(f"reward_model.layer: the model has {total} layers")
        for name, value in list(vars(text).items()):
            if "layer" in name and isinstance(value, list) and len(value) == total:
                setattr(text, name, value[:kept])
        text.num_hidden_layers = kept

    @property
    def model_class(self) -> str:
        """The name of the transformers class that loads the weights."""
        kind = self.config.model_type
        if kind.endswith("_thinker"):
            return type(self.config).__name__.removesuffix("Config") + "ForConditionalGeneration"
        if self.multimodal and kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
            return "AutoModelForImageTextToText"
        if self.multimodal and kind in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES:
            return "AutoModelForMultimodalLM"
        if (self.multimodal or self.seq2seq) and kind in _SEQ2SEQ:
            return "AutoModelForSeq2SeqLM"  # also where transformers files its audio-language models
        return "AutoModelForCausalLM"

    @property
    def context(self) -> int | None:
        """The context length in tokens, if the model has a limit."""
        config = self.config.get_text_config()
        sizes = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
        return next((size for size in sizes if size and size > 0), None)

    @cached_property
    def vocabulary(self) -> int:
        return max(self.tokenizer.get_vocab().values()) + 1

    @cached_property
    def ordinary_ids(self) -> list[int]:
        """Some tokens without a special meaning, for made-up inputs."""
        added = self.tokenizer.added_tokens_decoder
        return [index for index in range(min(self.vocabulary, 2000)) if index not in added]

    @cached_property
    def chat(self) -> ChatFormat:
        """Of the model's generation settings, only the tokens at which `generate` would stop are used."""
        try:
            generation = transformers.GenerationConfig.from_pretrained(self.path)
        except OSError:  # the file is optional
            generation = transformers.GenerationConfig.from_model_config(self.config)
        declared = {self.tokenizer.eos_token_id, *listed(generation.eos_token_id)} - {None}
        return ChatFormat(self.processor, self.multimodal, declared)

    @property
    def eos_ids(self) -> frozenset[int]:
        return self.chat.stop_ids

    @property
    def control_ids(self) -> frozenset[int]:
        return self.chat.control_ids

    @cached_property
    def placeholder_ids(self) -> frozenset[int]:
        """Tokens that stand for media when they are in a prompt."""
        names = [f"{kind}_token" for kind in self.preprocessors]
        if self.multimodal:
            names.append("boi_token")  # Gemma 3 expands this one
        tokens = (getattr(owner, name, None) for owner in (self.processor, self.tokenizer) for name in names)
        return frozenset(self.tokenizer.convert_tokens_to_ids([str(token) for token in tokens if token]))

    def remember(self, generation: Any, template_kwargs: Mapping[str, Any]) -> None:
        """Before a result is saved: it then stops and thinks as it was trained to, in any library that loads it."""
        known = listed(generation.eos_token_id)
        if taught := sorted(self.eos_ids - set(known)):
            generation.eos_token_id = [*known, *taught]
        owners = [self.processor, self.tokenizer] if self.multimodal else [self.tokenizer]
        for owner in owners:
            if template_kwargs and owner.chat_template:
                owner.chat_template = with_defaults(owner.chat_template, template_kwargs)
