"""The backbone of an encoder-decoder model: the prompt goes to the encoder, once for its whole group."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput

from lightrft_like.data.types import Prompt
from lightrft_like.errors import UserError
from lightrft_like.models import media
from lightrft_like.models.backbone import Backbone, Predictors
from lightrft_like.models.batching import MicroBatch, Packer, fed, rollouts_of


class Seq2SeqBackbone(Backbone):
    @property
    def start(self) -> int:
        start = getattr(self.model.config, "decoder_start_token_id", None)
        if start is None:
            raise UserError("model.path: this encoder-decoder model names no decoder_start_token_id")
        return start

    @property
    def packer(self) -> Packer:
        return Packer(shared=False, encoder=True)

    def stock_inputs(self, prompt: Prompt, continuation: list[int]) -> media.Inputs:
        ids = torch.tensor([[self.start, *continuation]], device=self.device)
        return super().stock_inputs(prompt, []) | {"decoder_input_ids": ids}

    def encode(self, prompts: Sequence[Prompt], samples: Sequence[int]) -> media.Inputs:
        """The decoder's view of the prompts, with a row for each sample."""
        ids, mask = self._padded([p.ids for p in prompts]), self._padded([[1] * len(p.ids) for p in prompts])
        states = self.model.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state
        counts = torch.tensor(samples, device=self.device)
        return self.encoded(states.repeat_interleave(counts, 0), mask.repeat_interleave(counts, 0))

    def encoded(self, states: Tensor, mask: Tensor) -> media.Inputs:
        return {"encoder_outputs": BaseModelOutput(last_hidden_state=states), "attention_mask": mask}

    def forward(self, batch: MicroBatch, with_imbalance: bool = False) -> Predictors:
        rollouts = rollouts_of(batch)
        inputs = self.encode([group.prompt for group in batch], [len(group.rollouts) for group in batch])
        # Padding on the right needs no mask, since the decoder is causal.
        ids = self._padded([[self.start, *fed(rollout)] for rollout in rollouts])
        states, _ = self.before_head(inputs | {"decoder_input_ids": ids, "use_cache": False})
        trained = self._padded([rollout.mask.tolist() or [0] for rollout in rollouts]).flatten().bool()
        targets = self._padded([rollout.ids or [0] for rollout in rollouts]).flatten()
        return Predictors(states[trained], targets[trained], lambda values: values, states.new_zeros(()).float())

    def _padded(self, rows: Sequence[Sequence[int]]) -> Tensor:
        return pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], batch_first=True).to(self.device)
