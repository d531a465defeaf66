"""Prefill: running prompts through the backbone, while an observer copies their keys and values to the KV cache."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightrft_like.kernels.types import AttentionCall
from lightrft_like.models import media
from lightrft_like.models.attention import Attend, KeysAndValues, Observer, SharedPromptAttention
from lightrft_like.models.backbone import Backbone, KeptPrefill, prefill_key
from lightrft_like.models.batching import Layout, MicroBatch, response_input_ids


class Continuation(NamedTuple):
    """New tokens after a prefix whose keys and values are known."""

    prefix: KeysAndValues
    ids: list[int]
    first_position: int


def run_row(backbone: Backbone, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """`ids` and `positions` [tokens] -> hidden states [tokens, hidden]. `attend` decides what each token sees."""
    return backbone.run({"input_ids": ids[None], "position_ids": positions[None], "attend": attend})[0]


def prefill(
    backbone: Backbone, batch: MicroBatch, observer: Observer, keep_for_update: bool = False
) -> tuple[Tensor, list[int]]:
    """For rollouts made by `read_at_end`: their last states [rollouts, hidden], and each one's next position.

    With `keep_for_update`, the batch is one prompt alone. It runs with gradients, and joins `backbone.prefills`.
    """
    layout = Layout.of(batch, shared=True)
    calls: list[AttentionCall] = []

    def observe(call: AttentionCall) -> None:
        if keep_for_update:
            calls.append(call)
        with torch.no_grad():
            observer(call)

    with torch.set_grad_enabled(keep_for_update):
        recorded = [backbone.record_prompt(group.prompt) for group in batch]
        states, _ = backbone.run(backbone.decoder_inputs(layout, recorded, [None] * len(batch), observer=observe))
    keys_and_values = {call.module: (call.key, call.value) for call in calls}
    if keep_for_update and len(keys_and_values) == len(calls):  # else a module ran twice, and would need two entries
        backbone.prefills[prefill_key(batch[0].prompt)] = KeptPrefill(recorded[0], keys_and_values)

    next_positions = []
    for group, inputs in zip(batch, recorded, strict=True):
        after_prompt = media.next_position(inputs, len(group.prompt.ids))
        next_positions += [after_prompt + len(response_input_ids(rollout)) for rollout in group.rollouts]
    return states[layout.predictors], next_positions


def prefill_continuations(backbone: Backbone, continuations: Sequence[Continuation], observer: Observer) -> Tensor:
    """Runs only the new tokens, all in one row. Returns each continuation's last state, [continuations, hidden]."""
    groups = []
    ids: list[int] = []
    positions: list[int] = []
    for prefix, new_ids, first_position in continuations:
        keys, _ = next(iter(prefix.values()))
        # Shared-prompt attention expects a cached prompt's last token in the row. So the first new token counts as
        # the end of the prompt, and the others as a response.
        group = [keys.shape[2] + 1]
        if len(new_ids) > 1:
            group.append(len(new_ids) - 1)
        groups.append(group)
        ids += new_ids
        positions += range(first_position, first_position + len(new_ids))
    prefixes: list[KeysAndValues | None] = [continuation.prefix for continuation in continuations]
    attend = SharedPromptAttention(groups, [None] * len(groups), prefixes, observer).attend
    row = torch.tensor([ids, positions], device=backbone.device)
    states = run_row(backbone, row[0], row[1], attend)
    ends = itertools.accumulate(len(continuation.ids) for continuation in continuations)
    return states[[end - 1 for end in ends]]
