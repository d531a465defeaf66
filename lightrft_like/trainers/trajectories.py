"""The lines of trajectories/. Those of a step's first groups also hold what the report needs to show them."""

import functools
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tokenizers.decoders import DecodeStream
from torch import Tensor

from lightrft_like.data.types import Group, Rollout
from lightrft_like.errors import first_line
from lightrft_like.models.batching import rollouts_of
from lightrft_like.runs.files import Attachment, Record
from lightrft_like.runs.report.previews import preview
from lightrft_like.runs.report.samples import GROUPS_PER_STEP
from lightrft_like.runs.trajectories import keeps_step
from lightrft_like.trainers.job import Job
from lightrft_like.trainers.summaries import trained_ids

log = logging.getLogger(__name__)
_MOST_PREVIEWS = 48  # of a group's prompt, and of its observations
_REFERENCE_CHARACTERS = 1000
_DECIMALS = 4  # of a log-prob or an advantage; in bf16, two passes already differ by more
_ENTROPY_DECIMALS = 3  # it only says how unsure the model was, and nothing is computed from it
_BROKEN_CHARACTER = "\N{REPLACEMENT CHARACTER}"


def are_kept(job: Job, step: int) -> bool:
    return keeps_step(job.config, step, job.last_step)


def lines(step: int, groups: Sequence[Group], tokenizer: Any) -> list[Record]:
    """Of this rank's own groups, which still have their media."""
    return [
        {
            "step": step,
            "row": group.row,
            "group": group.slot,
            "prompt": group.prompt.text,
            "prompt_ids": group.prompt.ids,
            "media": [media.absolute for media in group.example.media] if group.example else [],
            "completion": rollout.text,
            "completion_ids": rollout.ids,
            "logprobs": _rounded(rollout.arrays["sampler_logprobs"], _DECIMALS),
            "reward": rollout.reward,
            "rewards": rollout.rewards,
            "finish_reason": rollout.finish_reason,
            **({"turns": rollout.turns, "mask": rollout.mask.int().numpy()} if rollout.turns else {}),
            **({"extras": rollout.extras} if rollout.extras else {}),
            **shown,
        }
        for group in groups
        for rollout, shown in zip(group.rollouts, _for_report(group, tokenizer), strict=True)
    ]


def add_credit(own: Sequence[Record], sampled: Sequence[Group], trained: Sequence[Group]) -> None:
    """Add each token's entropy and advantage, or null for a sample whose step did not compute or use them."""
    rollouts, used = {group.slot: iter(group.rollouts) for group in sampled}, set(rollouts_of(trained))
    for line in own:
        rollout = next(rollouts[line["group"]])
        line["entropy"] = _if_finite(rollout.arrays.get("entropy"), _ENTROPY_DECIMALS)
        line["advantages"] = _if_finite(rollout.arrays["advantages"] if rollout in used else None, _DECIMALS)


def _rounded(values: Tensor, decimals: int) -> np.ndarray:
    return values.double().numpy().round(decimals) + 0.0  # the sum turns -0.0 into 0.0


def _if_finite(values: Tensor | None, decimals: int) -> np.ndarray | None:
    if values is None:
        return None
    rounded = _rounded(values, decimals)
    return rounded if np.isfinite(rounded).all() else None


def _for_report(group: Group, tokenizer: Any) -> list[Record]:
    if group.slot >= GROUPS_PER_STEP or group.example is None:
        return [{} for _ in group.rollouts]
    items = {kind: iter(decoded) for kind, decoded in group.prompt.decoded.items()}
    shown = group.example.media[:_MOST_PREVIEWS]
    previews = [_preview(media.kind, next(items[media.kind]), len(shown)) for media in shown]
    shared: Record = {"previews": previews} if previews else {}
    if (answer := group.example.columns.get("answer")) is not None:
        shared["reference"] = str(answer)[:_REFERENCE_CHARACTERS]
    made: dict[bytes, Attachment | None] = {}  # episodes of one prompt see much the same
    return [
        shared | {"tokens": _token_texts(rollout, tokenizer)} | _observed(group, rollout, made)
        for rollout in group.rollouts
    ]


def _observed(group: Group, rollout: Rollout, made: dict[bytes, Attachment | None]) -> Record:
    """An episode's pictures are the last ones of its context."""
    if not rollout.context:
        return {}
    added = rollout.context.added[len(group.prompt.added) :]
    for media, picture in zip(added, rollout.context.decoded["image"][-len(added) :], strict=True):
        if media.source not in made and len(made) < _MOST_PREVIEWS:
            made[media.source] = _preview("image", picture, len(added) * len(group.rollouts))
    return {"observed": [made.get(media.source) for media in added]}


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
        broken = [place for place, text in enumerate(texts) if _BROKEN_CHARACTER in text]
        # Neighbouring places have the same distance to their index in `broken`.
        for _, run in itertools.groupby(enumerate(broken), key=lambda pair: pair[1] - pair[0]):
            places = [place for _, place in run]
            span = slice(places[0], places[-1] + 1)
            texts[span] = _streamed(backend, ids[span])
    except Exception:  # a tokenizer written in Python, or bytes that change the meaning of those before them
        return None
    return texts


@functools.lru_cache(maxsize=1)
def _text_lookup(backend: Any) -> Callable[[int], str]:
    """A token's text in the middle of a response. Looking it up is many times faster than streaming every token."""

    @functools.cache
    def text_of(token: int) -> str:
        alone = _decoded(backend, [token])
        return alone if _BROKEN_CHARACTER in alone else _decoded(backend, [token, token])[len(alone) :]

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
