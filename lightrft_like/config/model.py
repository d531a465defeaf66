"""The model section."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from lightrft_like.config.base import Section, listed


class ModelConfig(Section):
    path: str
    """Hub id, folder, or a run's folder for its result. Its modalities are detected."""
    critic_path: str | None = None
    """The model that the critic starts from, if not `path`. It must have the same tokenizer."""
    processor_kwargs: dict[str, Any] = {}
    """Settings of the model's processor, such as {do_image_splitting: false} or {max_pixels: 262144}."""
    chat_template: str | None = None
    """A Jinja file to use in place of the model's own chat template. It is saved with the result."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The precision of the passes; trained weights stay in fp32. `auto` is bf16 on a GPU or a CPU with AMX."""
    attention: Literal["auto", "shared", "plain"] = "auto"
    """`auto` computes a prompt once for all its samples, if a check at start-up finds that exact."""
    gradient_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""
    freeze_towers: bool = False
    """Do not train the vision and audio encoders; each prompt's media is then encoded once a step."""
    train_layers: PositiveInt | None = None
    """Train only the decoder's top layers and what follows them. The rest runs once a step for all models."""
    lora_rank: NonNegativeInt = 0
    """Train LoRA adapters of this rank; 0 trains the weights themselves."""
    lora_alpha: PositiveFloat | None = None
    """An adapter's output is scaled by alpha / rank. Default: twice the rank."""
    lora_targets: Annotated[tuple[str, ...], BeforeValidator(listed)] = ()
    """Names of the modules to adapt, such as [q_proj, v_proj]. Default: all linear layers but the output layer."""
    adapter: str | None = None
    """A peft adapter for `path` to go on training, with its own rank and targets."""
    load_in_4bit: bool = False
    """QLoRA: hold the frozen weights in 4 bits."""
    trust_remote_code: bool = False
    """Run Python code that ships with the model."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.train_layers:
            self.refuse_unused(["lora_rank", "adapter", "freeze_towers"], "beside train_layers, which freezes the rest")
        if self.adapter:
            self.refuse_unused(["lora_rank", "lora_alpha", "lora_targets"], "with an adapter, which has its own")
        if not self.uses_lora:
            self.refuse_unused(["lora_alpha", "lora_targets", "load_in_4bit"], "without lora_rank")
        return self

    @property
    def uses_lora(self) -> bool:
        return bool(self.lora_rank or self.adapter)

    @property
    def trains_part(self) -> bool:
        """Whether most weights stay frozen. The reference is then the actor, with the first values of the others."""
        return self.uses_lora or self.train_layers is not None
