"""Building the lines of a run's trajectories/ folder, which runs/trajectories.py writes.

The lines of a step's first groups also hold what the report needs to show them: previews, and each token's text.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tokenizers.decoders import DecodeStream
from torch import Tensor

from lightrft_like.data.types import Group, Rollout, computed
from lightrft_like.errors import first_line
from lightrft_like.models.batching import rollouts_of
from lightrft_like.runs.files import Attachment, Record
from lightrft_like.runs.report.previews import preview
from lightrft_like.runs.report.samples import GROUPS_PER_STEP
from lightrft_like.trainers.summaries import trained_ids

log = logging.getLogger(__name__)
_MOST_PREVIEWS = 48  # of a group's prompt, and of its observations
_REFERENCE_CHARACTERS = 1000
_DECIMALS = 4  # of a log-prob or an advantage; in bf16, two passes already differ by more
_ENTROPY_DECIMALS = 3  # it only says how unsure the model was, and nothing is computed from it
_BROKEN_CHARACTER = "\N{REPLACEMENT CHARACTER}"


def lines(step: int, groups: Sequence[Group], tokenizer: Any) -> list[Record]:
    """One for each sample. The groups are those that this rank sampled, which still have their media."""
    return [
        _line(step, group, rollout) | report_fields
        for group in groups
        for rollout, report_fields in zip(group.rollouts, _report_fields(group, tokenizer), strict=True)
    ]


def _line(step: int, group: Group, rollout: Rollout) -> Record:
    line: Record = {
        "step": step,
        "row": group.row,
        "group": group.slot,
        "prompt": group.prompt.text,
        "prompt_ids": group.prompt.ids,
        "media": [media.absolute for media in group.example.media] if group.example else [],
        "completion": rollout.text,
        "completion_ids": rollout.ids,
        "logprobs": _rounded(computed(rollout.sampler_logprobs), _DECIMALS),
        "reward": rollout.reward,
        "rewards": rollout.rewards,
        "finish_reason": rollout.finish_reason,
    }
    if rollout.turns:
        line["turns"] = rollout.turns
        line["mask"] = rollout.mask.int().numpy()
    if rollout.extras:
        line["extras"] = rollout.extras
    return line


def add_entropy_and_advantages(lines: Sequence[Record], sampled: Sequence[Group], trained: Sequence[Group]) -> None:
    """Add each token's entropy and advantage, or null for a sample whose step did not compute or use them."""
    rollouts_by_slot = {group.slot: iter(group.rollouts) for group in sampled}  # a group's lines are in this order
    trained_rollouts = set(rollouts_of(trained))
    for line in lines:
        rollout = next(rollouts_by_slot[line["group"]])
        line["entropy"] = _rounded_if_finite(rollout.entropy, _ENTROPY_DECIMALS)
        line["advantages"] = _rounded_if_finite(rollout.advantages, _DECIMALS) if rollout in trained_rollouts else None


def _rounded(values: Tensor, decimals: int) -> np.ndarray:
    return values.double().numpy().round(decimals) + 0.0  # the sum turns -0.0 into 0.0


def _rounded_if_finite(values: Tensor | None, decimals: int) -> np.ndarray | None:
    if values is None:
        return None
    rounded = _rounded(values, decimals)
    return rounded if np.isfinite(rounded).all() else None


def _report_fields(group: Group, tokenizer: Any) -> list[Record]:
    """For each sample of the group."""
    if group.slot >= GROUPS_PER_STEP or group.example is None:
        return [{} for _ in group.rollouts]
    prompt_fields: Record = {}
    shown_media = group.example.media[:_MOST_PREVIEWS]
    if shown_media:
        decoded = {kind: iter(items) for kind, items in group.prompt.decoded.items()}
        prompt_fields["previews"] = [
            _preview(media.kind, next(decoded[media.kind]), len(shown_media)) for media in shown_media
        ]
    answer = group.example.columns.get("answer")
    if answer is not None:
        prompt_fields["reference"] = str(answer)[:_REFERENCE_CHARACTERS]
    previews: dict[bytes, Attachment | None] = {}  # a cache, since the episodes of one prompt see many equal pictures
    return [
        prompt_fields | {"tokens": _token_texts(rollout, tokenizer)} | _observed_pictures(group, rollout, previews)
        for rollout in group.rollouts
    ]


def _observed_pictures(group: Group, rollout: Rollout, previews: dict[bytes, Attachment | None]) -> Record:
    """Previews of the pictures in an episode's observations. They are the last pictures of its context."""
    if not rollout.context:
        return {}
    observed = rollout.context.added[len(group.prompt.added) :]
    pictures = rollout.context.decoded["image"][-len(observed) :]
    for media, picture in zip(observed, pictures, strict=True):
        if media.source not in previews and len(previews) < _MOST_PREVIEWS:
            previews[media.source] = _preview("image", picture, len(observed) * len(group.rollouts))
    return {"observed": [previews.get(media.source) for media in observed]}


def _preview(kind: str, decoded: Any, count: int) -> Attachment | None:
    try:
        return preview(kind, decoded, count)
    except Exception as error:  # Pillow and FFmpeg raise nearly any class, and a build may lack an encoder
        _warn_once(f"The report leaves out some {kind} items: {first_line(error)}")
        return None


def _token_texts(rollout: Rollout, tokenizer: Any) -> list[str] | None:
    """One for each trained token. A character that spans several tokens goes to the last of them."""
    ids = trained_ids(rollout)
    try:
        backend = tokenizer.backend_tokenizer
        text_of = _text_lookup(backend)
        texts = list(map(text_of, ids))
        texts[0] = _decoded(backend, ids[:1])  # some tokenizers drop the space that starts a text
        for span in _broken_spans(texts):
            texts[span] = _streamed(backend, ids[span])
    except Exception:  # a tokenizer written in Python, or bytes that change the meaning of those before them
        return None
    return texts


def _broken_spans(texts: list[str]) -> list[slice]:
    """Each run of neighbouring tokens that hold only parts of characters."""
    spans: list[slice] = []
    for index in [index for index, text in enumerate(texts) if _BROKEN_CHARACTER in text]:
        extends_last_span = spans and spans[-1].stop == index
        start = spans.pop().start if extends_last_span else index
        spans.append(slice(start, index + 1))
    return spans


@functools.lru_cache(maxsize=1)
def _text_lookup(backend: Any) -> Callable[[int], str]:
    """A token's text in the middle of a response. Looking it up is many times faster than streaming every token."""

    @functools.cache
    def text_of(token: int) -> str:
        alone = _decoded(backend, [token])
        if _BROKEN_CHARACTER in alone:
            return alone
        return _decoded(backend, [token, token])[len(alone) :]  # the second copy keeps its leading space

    return text_of


def _streamed(backend: Any, ids: list[int]) -> list[str]:
    """The texts of tokens that hold parts of characters."""
    stream = DecodeStream(skip_special_tokens=False)
    texts = [stream.step(backend, token) or "" for token in ids]
    texts[-1] += _decoded(backend, ids)[len("".join(texts)) :]  # the stream holds back an unfinished character
    return texts


def _decoded(backend: Any, ids: list[int]) -> str:
    return backend.decode(ids, skip_special_tokens=False)


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
