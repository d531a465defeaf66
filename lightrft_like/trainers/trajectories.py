"""The lines of trajectories/. Those of a step's first groups also hold what the report needs to show them."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream
from torch import Tensor

from lightrft_like.data.types import Group, Rollout
from lightrft_like.errors import first_line
from lightrft_like.models.batching import rollouts_of
from lightrft_like.runs.files import Attachment, Record
from lightrft_like.runs.previews import preview
from lightrft_like.runs.samples import GROUPS_PER_STEP
from lightrft_like.trainers.summaries import trained_ids

log = logging.getLogger(__name__)
_MOST_PREVIEWS = 48  # of a group's prompt, and of its observations
_REFERENCE_CHARACTERS = 1000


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
            "logprobs": rollout.arrays["sampler_logprobs"].tolist(),
            "reward": rollout.reward,
            "rewards": rollout.rewards,
            "finish_reason": rollout.finish_reason,
            **({"turns": rollout.turns, "mask": rollout.mask.int().tolist()} if rollout.turns else {}),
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
        line["entropy"] = _rounded(rollout.arrays.get("entropy"))
        line["advantages"] = _rounded(rollout.arrays["advantages"] if rollout in used else None)


def _rounded(values: Tensor | None) -> list[float] | None:
    return values.double().round(decimals=4).tolist() if values is not None and values.isfinite().all() else None


def _for_report(group: Group, tokenizer: Any) -> list[Record]:
    if group.slot >= GROUPS_PER_STEP or group.example is None:
        return [{} for _ in group.rollouts]
    items = {kind: iter(decoded) for kind, decoded in group.prompt.decoded.items()}
    previews = [_preview(media.kind, next(items[media.kind])) for media in group.example.media[:_MOST_PREVIEWS]]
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
            made[media.source] = _preview("image", picture)
    return {"observed": [made.get(media.source) for media in added]}


def _preview(kind: str, decoded: Any) -> Attachment | None:
    try:
        return preview(kind, decoded)
    except Exception as error:  # Pillow and FFmpeg raise nearly any class, and a build may lack an encoder
        _warn_once(f"The report leaves out some {kind} items: {first_line(error)}")
        return None


def _token_texts(rollout: Rollout, tokenizer: Any) -> list[str] | None:
    """One for each trained token. A character that spans several tokens goes to the last of them."""
    stream = DecodeStream(skip_special_tokens=False)
    try:
        backend, ids = tokenizer.backend_tokenizer, trained_ids(rollout)
        texts = [stream.step(backend, token) or "" for token in ids]
        whole, so_far = backend.decode(ids, skip_special_tokens=False), "".join(texts)
    except Exception:  # a tokenizer written in Python, or bytes that change the meaning of those before them
        return None
    return [*texts[:-1], texts[-1] + whole[len(so_far) :]]  # the stream holds back an unfinished character


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
