"""The rollout section: the engine, how tokens are drawn, and episodes of several turns."""

from typing import Annotated, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from lightrft_like.config.base import EngineName, Section, listed
from lightrft_like.config.importing import is_import_path
from lightrft_like.config.secrets import Options
from lightrft_like.errors import suggestion


def _check_engine_name(name: str) -> str:
    built_in = get_args(EngineName)
    if name not in built_in and not is_import_path(name):
        raise ValueError(f"expected {', '.join(built_in)} or file.py:Class, not '{name}'.{suggestion(name, built_in)}")
    return name


class RolloutConfig(Section):
    engine: Annotated[str, AfterValidator(_check_engine_name)] = "auto"
    """The inference engine: `auto`, `native`, `vllm`, `sglang`, or your own as file.py:Class.
    `auto` is vLLM or SGLang on a GPU, if one is installed and has the model, and else `native`."""
    tensor_parallel: PositiveInt = 1
    """For vLLM and SGLang: this many ranks of a node share one copy of the model."""
    engine_options: Options = {}
    """Keyword arguments for vLLM, SGLang or your own engine, such as {quantization: fp8}."""
    memory_fraction: float | None = Field(default=None, gt=0, lt=1)
    """Share of a GPU that the engine takes while it samples. Default: 0.8 of what is free (`native`: half)."""
    prompts_per_step: PositiveInt = 4
    """Prompts in each step, counted over all ranks."""
    group_size: PositiveInt = 8
    """Samples per prompt."""
    max_new_tokens: PositiveInt = 128  # a command that samples takes its default from config/defaults.py
    """Limit on a response; in an episode, on all that follows the prompt."""
    temperature: PositiveFloat = 1.0
    """Applies to sampling and to every log-prob in the loss."""
    top_k: NonNegativeInt = 0
    """Sample among the k likeliest tokens; 0 for all."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample among the likeliest tokens that make up this mass."""
    first_token_temperature: PositiveFloat | None = None
    """FIRE: draw each response's first token at this temperature, such as 10."""
    first_token_top_k: int = Field(default=16, ge=2)
    """FIRE: draw it from this many of the likeliest tokens."""
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(listed)] = ()
    """Strings that end a response. They stay part of it."""
    eval_temperature: NonNegativeFloat = 0.0
    """The temperature in evaluation; 0 is greedy."""
    sync_every: PositiveInt = 1
    """The engine gets new weights once in this many steps, and samples for all of them at once."""
    prompt_choice: Literal["all", "pass_rate"] = "all"
    """`pass_rate` tends to skip prompts that have so far been solved always, or never."""
    pass_reward: float = 0.5
    """For `pass_rate`: a sample passes with at least this reward."""
    tools: Annotated[tuple[str, ...], BeforeValidator(listed)] = ()
    """Functions that the model may call, each as module:function or file.py:function."""
    environment: str | None = None
    """A class with `reset` and `step`, named in the same way."""
    max_turns: PositiveInt = 8
    """Limit on the model's turns in an episode."""
    max_turn_tokens: PositiveInt | None = None
    """Limit on one of those turns."""
    timeout_seconds: PositiveFloat = 60
    """Limit on one call of a tool or an environment."""
    cache_gb: PositiveFloat | None = None
    """Size of the KV cache per rank. Default: 2 on a CPU; on a GPU it follows from `memory_fraction`."""
    max_logprob_gap: PositiveFloat | None = None
    """Stop if `logprob_gap` exceeds this. Default: 0.02 in fp32, 0.2 in bf16."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.engine == "native":
            self.refuse_unused(["tensor_parallel"], "with the engine 'native'")
        if self.engine in ("auto", "native"):
            self.refuse_unused(["engine_options"], "unless the engine is named: vllm, sglang or file.py:Class")
        if self.cache_gb:
            self.refuse_unused(["memory_fraction"], "beside cache_gb")
        if self.first_token_temperature is None:
            self.refuse_unused(["first_token_top_k"], "without first_token_temperature")
        if self.prompt_choice == "all":
            self.refuse_unused(["pass_reward"], "with prompt_choice 'all'")
        if not self.has_episodes:
            self.refuse_unused(["max_turns", "max_turn_tokens", "timeout_seconds"], "without tools or an environment")
        return self

    @property
    def truncates(self) -> bool:
        """Whether top-k or top-p cuts off part of the distribution."""
        return bool(self.top_k) or self.top_p < 1

    @property
    def has_episodes(self) -> bool:
        return bool(self.tools or self.environment)
