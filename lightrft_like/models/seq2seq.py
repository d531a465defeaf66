"""The backbone of an encoder-decoder model: the prompt goes to the encoder, once for its whole group."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput

from lightrft_like.data.types import Prompt
from lightrft_like.errors import UserError
from lightrft_like.models import media
from lightrft_like.models.backbone import Backbone, BackboneOutput
from lightrft_like.models.batching import MicroBatch, Packer, response_input_ids, rollouts_of


class Seq2SeqBackbone(Backbone):
    @property
    def start_id(self) -> int:
        """The decoder's first input."""
        start = getattr(self.model.config, "decoder_start_token_id", None)
        if start is None:
            raise UserError("model.path: this encoder-decoder model names no decoder_start_token_id")
        return start

    @property
    def packer(self) -> Packer:
        return Packer(shared=False, encoder=True)

    def stock_inputs(self, prompt: Prompt, continuation: list[int]) -> media.Inputs:
        ids = torch.tensor([[self.start_id, *continuation]], device=self.device)
        return super().stock_inputs(prompt, []) | {"decoder_input_ids": ids}

    def encode(self, prompts: Sequence[Prompt], sample_counts: Sequence[int]) -> media.Inputs:
        """Runs the encoder once per prompt, and repeats its output for each of the prompt's samples."""
        ids = self._padded([prompt.ids for prompt in prompts])
        mask = self._padded([[1] * len(prompt.ids) for prompt in prompts])
        states = self.model.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state
        counts = torch.tensor(sample_counts, device=self.device)
        return self.cross_attention_inputs(states.repeat_interleave(counts, 0), mask.repeat_interleave(counts, 0))

    def cross_attention_inputs(self, states: Tensor, mask: Tensor) -> media.Inputs:
        """The model's arguments for the encoder's `states` [samples, tokens, hidden] and `mask` [samples, tokens]."""
        return {"encoder_outputs": BaseModelOutput(last_hidden_state=states), "attention_mask": mask}

    def forward(self, batch: MicroBatch, with_imbalance: bool = False) -> BackboneOutput:
        rollouts = rollouts_of(batch)
        inputs = self.encode([group.prompt for group in batch], [len(group.rollouts) for group in batch])
        # Padding on the right needs no mask, since the decoder is causal.
        ids = self._padded([[self.start_id, *response_input_ids(rollout)] for rollout in rollouts])
        states, _ = self.run_until_head(inputs | {"decoder_input_ids": ids, "use_cache": False})
        # An empty rollout still has a row, with the start token, which is not trained.
        trained = self._padded([rollout.mask.tolist() or [0] for rollout in rollouts]).flatten().bool()
        targets = self._padded([rollout.ids or [0] for rollout in rollouts]).flatten()
        no_imbalance = states.new_zeros((), dtype=torch.float32)
        return BackboneOutput(states[trained], targets[trained], gather=lambda values: values, imbalance=no_imbalance)

    def _padded(self, rows: Sequence[Sequence[int]]) -> Tensor:
        """[rows, longest], padded with zeros on the right."""
        return pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], batch_first=True).to(self.device)
