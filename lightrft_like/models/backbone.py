"""A stock transformers model up to its output layer, run on micro-batches of groups."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from lightrft_like.data.types import Prompt
from lightrft_like.distributed import SequenceGroup
from lightrft_like.errors import UserError
from lightrft_like.models import experts, media
from lightrft_like.models.attention import (
    SHARED_ATTENTION,
    KeysAndValues,
    Observer,
    SharedPromptAttention,
    sequence_parallel,
)
from lightrft_like.models.batching import Layout, MicroBatch, Packer, dummy_group, shared_row_length
from lightrft_like.models.frozen_outputs import reusing_frozen_layers, reusing_towers
from lightrft_like.models.hooks import forward_replaced
from lightrft_like.transformers_internals import attention_implementation, set_attention_implementation

# How a micro-batch is laid out:
#   shared: all groups in one row, each prompt once, with shared-prompt attention
#   padded: a right-padded row per sample, with the model's own attention
#   single: one sample per pass, for a model whose mask depends on its media and cannot be shared
Path = Literal["shared", "padded", "single"]


@dataclass
class BackboneOutput:
    """The states that predict a micro-batch's trained tokens; under sequence parallelism, this rank's part of them."""

    states: Tensor  # [trained tokens, hidden]
    targets: Tensor  # [trained tokens]
    gather: Callable[[Tensor], Tensor]  # [this rank's trained tokens, ...] -> [the micro-batch's trained tokens, ...]
    imbalance: Tensor  # []: the experts' load-balancing loss, summed over samples


@dataclass
class KeptPrefill:
    """The engine's prefill of one prompt, with its autograd graph, so that the update need not run the prompt again."""

    recorded: media.Inputs | None  # the decoder's inputs, if the prompt has media
    keys_and_values: KeysAndValues


def prefill_key(prompt: Prompt) -> Hashable:
    """A text prompt reaches the update as a copy, so it is known by its ids."""
    return prompt if prompt.media else tuple(prompt.ids)


def output_layer_prefix(model: Any) -> str:
    """What the names of the output layer's weights start with, such as "lm_head."."""
    head = model.get_output_embeddings()
    return next((name for name, module in model.named_modules() if module is head), "") + "."


class Backbone(nn.Module):
    """Always in eval mode, which switches off every kind of dropout and routing noise at once."""

    def __init__(self, model: Any, multimodal: bool) -> None:
        super().__init__()
        self.model = model.eval()
        self.multimodal = multimodal
        self.path: Path = "padded"
        self.sequence_group: SequenceGroup | None = None
        self.text_config = self.decoder.config if multimodal else model.config
        self._stock_attention = attention_implementation(self.text_config)
        # Parts whose outputs never change, and so are reused between passes. `freezing.py` sets them.
        self.frozen_towers: dict[str, nn.Module] = {}
        self.frozen_layers: tuple[nn.Module, ...] = ()
        self.prefills: dict[Hashable, KeptPrefill] = {}  # by `prefill_key`; whoever changes the weights clears it
        self.token_bytes = 0  # activation memory per token in a training pass; measured on a GPU only
        self.checkpoints_layers = False

    @property
    def decoder(self) -> Any:
        return self.model.get_decoder()

    @property
    def towers(self) -> dict[str, nn.Module]:
        """The vision and audio encoders, by name."""
        return media.find_towers(self.model, self.decoder) if self.multimodal else {}

    @property
    def layers(self) -> list[nn.Module]:
        """The repeated blocks of the decoder and the towers."""
        return [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def packer(self) -> Packer:
        switch_length = 1 if self.path == "single" else _switch_length(self.text_config)
        return Packer(self.shared, switch_length, towers_run=not self.frozen_towers)

    @property
    def shared(self) -> bool:
        return self.path == "shared"

    @property
    def can_keep_prefills(self) -> bool:
        """Whether a prompt's prefill is the same computation as its part of a training pass."""
        return not (self.sequence_group or self.frozen_layers or self.checkpoints_layers or self.packer.switch_length)

    def use_path(self, path: Path) -> None:
        self.path = path
        set_attention_implementation(self.text_config, SHARED_ATTENTION if self.shared else self._stock_attention)

    @contextmanager
    def stock(self) -> Iterator[Any]:
        """The transformers model, with the attention that it was loaded with."""
        current = attention_implementation(self.text_config)
        set_attention_implementation(self.text_config, self._stock_attention)
        try:
            yield self.model
        finally:
            set_attention_implementation(self.text_config, current)

    def stock_inputs(self, prompt: Prompt, continuation: list[int]) -> media.Inputs:
        return media.stock_inputs(prompt, continuation, self.device)

    def drop_head(self) -> int:
        """Frees the output layer, for a model with another head. Returns the hidden size."""
        head = self.model.get_output_embeddings()
        # The output layer never runs, though some models look at its dtype. If tied, the embedding keeps the tensor.
        del head.weight
        head.weight = torch.empty(0)
        head.bias = None
        return head.in_features

    def reusing_towers(self, prompt: Prompt) -> AbstractContextManager[None]:
        return reusing_towers(self.frozen_towers, prompt, self.model.name_or_path)

    def spread_over(self, ranks: SequenceGroup | None) -> None:
        """Switches sequence parallelism on: each of the ranks computes a slice of every row."""
        if ranks and (not self.shared or self.packer.switch_length):
            raise UserError("strategy.sequence_parallel needs shared-prompt attention that ignores the row's length")
        self.sequence_group = ranks

    def forward(self, batch: MicroBatch, with_imbalance: bool = False) -> BackboneOutput:
        ranks = self.sequence_group
        if ranks:
            padding = -shared_row_length(batch) % ranks.size
            if padding:
                batch = [*batch, dummy_group(padding)]
        layout = Layout.of(batch, self.shared)
        total_tokens = layout.grid.numel()
        if ranks:
            layout = replace(layout, grid=layout.grid.chunk(ranks.size, 1)[ranks.rank])

        # The load-balancing loss needs the routing of the prompt's tokens too, so it cannot skip them.
        prefills = [None if with_imbalance else self._kept_prefill(group.prompt) for group in batch]
        if any(prefills):
            layout = layout.without_prompts([prefill is not None for prefill in prefills])
        response_length = total_tokens - len(batch[0].prompt.ids) if self.path == "single" else 0
        recorded = [
            prefill.recorded if prefill else self.record_prompt(group.prompt, response_length)
            for group, prefill in zip(batch, prefills, strict=True)
        ]
        cached_prompts = [prefill.keys_and_values if prefill else None for prefill in prefills]
        inputs = self.decoder_inputs(layout, recorded, cached_prompts, ranks)
        if with_imbalance:
            inputs["output_router_logits"] = True

        reuses = self.frozen_layers and self.shared and not ranks and not with_imbalance
        with reusing_frozen_layers(self.frozen_layers, batch, self.model.name_or_path) if reuses else nullcontext():
            states, output = self.run(inputs)
        return self._select_trained(states, layout, total_tokens, output.router_logits if with_imbalance else None)

    def _kept_prefill(self, prompt: Prompt) -> KeptPrefill | None:
        if not self.prefills:
            return None
        if torch.is_grad_enabled():  # its graph can serve only one backward pass
            return self.prefills.pop(prefill_key(prompt), None)
        return self.prefills.get(prefill_key(prompt))

    def _select_trained(
        self, states: Tensor, layout: Layout, total_tokens: int, router_logits: list[Tensor] | None
    ) -> BackboneOutput:
        """`states` [tokens, hidden] is this rank's slice of the micro-batch's `total_tokens`."""
        ranks, device = self.sequence_group, self.device
        first_token = total_tokens // ranks.size * ranks.rank if ranks else 0
        predictors = layout.predictors.to(device) - first_token
        on_this_rank = ((predictors >= 0) & (predictors < len(states))).nonzero()[:, 0]
        trained_tokens = len(predictors)

        def gather(values: Tensor) -> Tensor:
            return ranks.assemble(values, on_this_rank, trained_tokens) if ranks else values

        imbalance = states.new_zeros((), dtype=torch.float32)
        if router_logits is not None:
            routing = experts.routing(router_logits, self.text_config.num_experts_per_tok)
            if ranks:
                routing = ranks.assemble(routing, first_token + torch.arange(len(states), device=device), total_tokens)
            imbalance = experts.imbalance(routing, layout.samples)
        targets = layout.targets.to(device)[on_this_rank]
        return BackboneOutput(states[predictors[on_this_rank]], targets, gather, imbalance)

    def record_prompt(self, prompt: Prompt, response_length: int = 0) -> media.Inputs | None:
        """What the stock model passes to its text decoder for a prompt with media. This runs the towers.

        `response_length` placeholder tokens follow the prompt, so that the model's masks cover a response too.
        """
        if not prompt.media:
            return None
        inputs = media.stock_inputs(prompt, [0] * response_length, self.device)
        with self.reusing_towers(prompt):
            return media.record_decoder_inputs(self.model, self.decoder, inputs)

    def decoder_inputs(
        self,
        layout: Layout,
        recorded: list[media.Inputs | None],
        cached_prompts: list[KeysAndValues | None],
        ranks: SequenceGroup | None = None,
        observer: Observer | None = None,
    ) -> media.Inputs:
        """The arguments for `run`. `recorded` (from `record_prompt`) and `cached_prompts` have an entry per group."""
        if any(recorded):
            as_text = media.stock_inputs(Prompt(layout.ids.tolist()), [], self.device)
            text = media.record_decoder_inputs(self.model, self.decoder, as_text)
            if self.path == "single" and recorded[0]:
                inputs = media.with_response(recorded[0], text, layout.segments[0][0])
            else:
                inputs = media.arrange(layout, recorded, text)
        else:
            inputs = {"input_ids": layout.ids[layout.grid].to(self.device)}
            if self.shared:
                inputs["position_ids"] = layout.positions[layout.grid].to(self.device)
        if self.shared:
            prompt_masks = [media.prompt_mask(prompt) for prompt in recorded]
            attend = SharedPromptAttention(layout.segments, prompt_masks, cached_prompts, observer).attend
            inputs["attend"] = sequence_parallel(ranks, attend) if ranks else attend
        return inputs

    def run(self, inputs: media.Inputs) -> tuple[Tensor, Any]:
        """The last hidden states, [rows * tokens, hidden], and the model's own output."""
        tokens = inputs["inputs_embeds" if "inputs_embeds" in inputs else "input_ids"]
        # Without a mask, transformers would read restarting positions as packed, unrelated sequences.
        inputs = {"attention_mask": tokens.new_ones(tokens.shape[:2], dtype=torch.long), **inputs, "use_cache": False}
        if self.multimodal:
            output = self.decoder(**inputs)
            return output.last_hidden_state.flatten(0, 1), output
        return self.run_until_head(inputs)

    def run_until_head(self, inputs: media.Inputs) -> tuple[Tensor, Any]:
        """Some models transform the decoder's output before their output layer, so take what reaches that layer."""
        head = self.model.get_output_embeddings()
        head_inputs = []

        def intercept(states: Tensor) -> Tensor:
            head_inputs.append(states)
            return states.new_empty(len(states), 0, head.out_features)  # logits for no tokens

        with forward_replaced(head, intercept):
            output = self.model(**inputs)
        return head_inputs[0].flatten(0, 1), output


def _switch_length(config: Any) -> int | None:
    """The row length from which the model computes differently: longrope rescales, and Llama 4 tempers attention."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return config.floor_scale if getattr(config, "attn_temperature_tuning", False) else None
