"""The sections of the configuration. A field's docstring is its help text."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from lightrft_like.config.base import Section, entries, listed


class ModelConfig(Section):
    path: str
    """Hub id or folder. Its modalities are detected."""
    critic_path: str | None = None
    """The model that the critic starts from, if not `path`. It must have the same tokenizer."""
    processor_kwargs: dict[str, Any] = {}
    """Settings of the model's processor, such as {do_image_splitting: false} or {max_pixels: 262144}."""
    chat_template: str | None = None
    """A Jinja file to use in place of the model's own chat template. It is saved with the result."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of compute; trained weights stay in fp32. `auto` is bf16 on a GPU or a CPU with AMX."""
    attention: Literal["auto", "shared", "plain"] = "auto"
    """`auto` shares each prompt among its samples if the start-up probe finds that exact."""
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
        """If so, the reference is the actor itself, with that part's first values swapped in."""
        return self.uses_lora or self.train_layers is not None


class Source(Section):
    path: str
    """File, folder or hub id."""
    split: str | None = None
    """Which split of a hub set or folder, or which value of a file's `split` column."""
    subset: str | None = None
    """The configuration name of a hub set."""
    weight: PositiveFloat | None = None
    """This source's share of the rows drawn. Without weights, sources are concatenated."""


Sources = Annotated[tuple[Source, ...], entries("path")]
Column = Literal[
    "prompt", "text", "context", "answer", "completion", "system", "choices", "tools", "images", "videos", "audios"
]


class MediaConfig(Section):
    allow_urls: bool = False
    """Fetch http(s) URLs that the data names."""
    max_pixels: PositiveInt = 64_000_000
    """A larger image or video frame is refused. To scale images down, use `model.processor_kwargs`."""
    max_megabytes: PositiveFloat = 1024
    """A larger file or download is refused."""
    max_audio_seconds: PositiveFloat = 600
    """A longer clip is refused, as is one longer than the model's own window."""
    max_video_seconds: PositiveFloat = 600
    """A longer video is refused."""
    video_fps: PositiveFloat = 2.0
    """Frames taken per second of video."""
    video_max_frames: int = Field(default=32, ge=2)
    """Frames are spread evenly over a video that would give more than this."""
    video_max_pixels: PositiveInt = 262_144
    """Larger frames are scaled down to this area as they are decoded."""


class DataConfig(Section):
    train: Sources = ()
    """File, folder or hub id; or a list of them, each optionally {path, split, subset, weight}."""
    eval: Sources = ()
    """Held-out data, in the same form."""
    mixed: Sources = ()
    """For `train`: supervised rows or documents whose loss is added, with the weight algorithm.sft_coef."""
    columns: dict[Column, str | None] = {}
    """Your names for columns that are not recognised, such as {prompt: task, answer: meta.gold}; null ignores one."""
    system_prompt: str | None = None
    """Added to rows that have no system message of their own."""
    chat_template: bool = True
    """Make a plain string a user turn, if the model has a chat template."""
    shuffle: bool = True
    """Visit the rows in a new seeded order on each pass."""
    max_prompt_tokens: PositiveInt | None = None
    """Limit on a prompt (for `sft`, a row), media included. Default: the context less the new tokens."""
    max_eval_rows: PositiveInt | None = None
    """Evaluate on the first rows only."""
    drop_invalid: bool = False
    """Drop and count broken or over-long rows, instead of stopping."""
    rows_per_step: PositiveInt = 16
    """For the offline trainers and for `mixed`: rows, or pairs, in one update, over all ranks."""
    min_reward: float | None = None
    """For `sft`: leave out rows whose `reward` is lower, or missing."""
    judge: bool = False
    """Read preference pairs, and train a judge that sees both candidates and gives a verdict."""
    instruction: str | None = None
    """What a judge is asked, or what a scalar model reads beside generated media. It may hold {prompt}."""
    media: MediaConfig = MediaConfig()

    @model_validator(mode="after")
    def _check(self) -> Self:
        for role in ("train", "mixed"):
            if len({source.weight is None for source in getattr(self, role)}) > 1:
                raise ValueError(f"{role}: give a weight to every source or to none")
        if any(source.weight for source in self.eval):
            raise ValueError("eval: weight has no effect, since every row is evaluated once")
        return self


class OptimConfig(Section):
    optimizer: Literal["adamw", "adamw_8bit"] = "adamw"
    """`adamw_8bit` keeps its moments in a quarter of the memory."""
    learning_rate: NonNegativeFloat = 1e-6
    """AdamW's peak rate."""
    critic_learning_rate: NonNegativeFloat = 1e-5
    """The critic's peak rate."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    """AdamW's moment decays."""
    weight_decay: NonNegativeFloat = 0.0
    """Applied to matrices, not to biases and norms."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """After warm-up, `linear` and `cosine` fall towards 0 at the end of the run."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises to its peak."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Gradients are clipped to this norm; null for no clipping."""
    updates_per_step: PositiveInt = 1
    """The rollout is cut into this many minibatches, with an optimizer update each."""
    epochs_per_step: PositiveInt = 1
    """Passes over each rollout."""
    aux_loss_coef: NonNegativeFloat = 0.0
    """Weight of the actor's load-balancing loss, for mixture-of-experts models."""
    ema_decay: float | None = Field(default=None, gt=0, lt=1)
    """Keep a moving average of the actor, which retains this share at each step, and save it as model-ema/."""


class StrategyConfig(Section):
    name: Literal["auto", "ddp", "fsdp", "deepspeed"] = "auto"
    """`auto` is `ddp` if whole models fit in half of a rank's memory, and otherwise `fsdp`."""
    zero_stage: int = Field(default=3, ge=1, le=3)
    """For `deepspeed`: shard the optimizer state (1), the gradients too (2), and the weights too (3)."""
    shard_ranks: PositiveInt | None = None
    """For `fsdp`: shard within groups of this many ranks, such as a node, and replicate across them."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """Keep the optimizer state (`deepspeed`), or the weights as well (`fsdp`, ZeRO-3), in host memory."""
    offload_reference: bool = False
    """Keep the reference model in host memory between its passes."""
    sequence_parallel: PositiveInt = 1
    """Ulysses: this many ranks share each row of tokens."""
    max_tokens_per_batch: PositiveInt | None = None
    """Tokens per forward pass and rank. Default: 1,536 on a CPU, what fits on a GPU, more for long prompts."""
    timeout_minutes: PositiveFloat = 120
    """How long a rank waits for the others."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        owners = {"zero_stage": ["deepspeed"], "shard_ranks": ["fsdp"], "offload": ["fsdp", "deepspeed"]}
        self.refuse_unused([key for key, names in owners.items() if self.name not in names], f"under '{self.name}'")
        if (self.name, self.offload) == ("fsdp", "optimizer"):
            raise ValueError("offload: fsdp offloads weights and optimizer state together, so choose 'all'")
        if self.offload == "all" and self.zero_stage < 3:
            raise ValueError("offload: only zero_stage 3 can offload the weights; choose 'optimizer'")
        return self

    @property
    def shards_weights(self) -> bool:
        return self.name == "fsdp" or (self.name == "deepspeed" and self.zero_stage == 3)


class RunConfig(Section):
    output_dir: str = "out"
    """Running the same command again resumes from here."""
    max_steps: PositiveInt | None = None
    """The data wraps round until then. Default: one pass."""
    seed: NonNegativeInt = 0
    """Of the data order, the samples and any new weights."""
    save_every: NonNegativeInt = 20
    """Steps between checkpoints; 0 saves at the end only."""
    keep_checkpoints: PositiveInt = 2
    """How many of the latest checkpoints are kept."""
    keep_best: bool = True
    """Also save and keep the checkpoint with the best evaluation."""
    eval_every: NonNegativeInt = 20
    """Steps between evaluations; 0 evaluates at the start and the end only."""
    save_trajectories: bool = True
    """Write every sample to trajectories/. The report takes its samples from there."""
    trackers: Annotated[tuple[Literal["tensorboard", "wandb"], ...], BeforeValidator(listed)] = ()
    """Also send the metrics to these; each needs the extra of its name."""
