"""Prompts that are put together from ids, so that no token is rendered or encoded a second time."""

import itertools
from dataclasses import replace
from typing import Any

import torch

from lightrft_like.data.encoding.encoder import Encoder
from lightrft_like.data.types import Media, Prompt, RowError


def _per_token(prompt: Prompt) -> dict[str, Any]:
    return {name: value for name, value in prompt.media.items() if name.endswith("token_type_ids")}


def shortened(prompt: Prompt, count: int) -> Prompt:
    """Without its last `count` tokens, which are text."""
    end, bare_end = len(prompt.ids) - count, len(prompt.bare_ids) - count
    cut = {name: value[:, :end] for name, value in _per_token(prompt).items()}
    return replace(prompt, ids=prompt.ids[:end], bare_ids=prompt.bare_ids[:bare_end], media=prompt.media | cut)


def extended(prompt: Prompt, ids: list[int]) -> Prompt:
    longer = {name: torch.nn.functional.pad(value, (0, len(ids))) for name, value in _per_token(prompt).items()}
    bare_ids = prompt.bare_ids + ids if prompt.bare_ids else []
    return replace(prompt, ids=prompt.ids + ids, bare_ids=bare_ids, media=prompt.media | longer)


def spliced(encoder: Encoder, pieces: list[str | list[int]], media: list[Media], added: list[Media]) -> Prompt:
    """A prompt that remembers its `pieces` and the media `added` to the row's, so that it can be made again."""
    return replace(spliced_with_starts(encoder, pieces, media + added)[0], pieces=pieces, added=added)


def spliced_with_starts(
    encoder: Encoder, pieces: list[str | list[int]], media: list[Media]
) -> tuple[Prompt, list[int]]:
    """`pieces` are text and ids in turn, with text first and last. Also gives where each piece of ids begins.

    The processor must see all media at once. So it gets the texts joined by an end marker, which no tokenizer
    merges with its neighbours, and each of those markers then gives way to its ids.
    """
    texts, fillings = [p for p in pieces if isinstance(p, str)], [p for p in pieces if not isinstance(p, str)]
    marker, marker_id = encoder.tokenizer.eos_token or "", encoder.tokenizer.eos_token_id
    prompt = encoder.prompt(marker.join(texts), media)
    ordinals = [sum(text.count(marker) + 1 for text in texts[: index + 1]) - 1 for index in range(len(fillings))]

    def filled(ids: list[int], values: list[int], blank: bool = False) -> list[int]:
        markers, result = [place for place, token in enumerate(ids) if token == marker_id], list(values)
        if fillings and len(markers) <= ordinals[-1]:
            raise RowError("the tokenizer does not keep its end marker as one token")
        for ordinal, filling in reversed(list(zip(ordinals, fillings, strict=True))):
            result[markers[ordinal] : markers[ordinal] + 1] = [0] * len(filling) if blank else filling
        return result

    types = {n: v.new_tensor([filled(prompt.ids, v[0].tolist(), blank=True)]) for n, v in _per_token(prompt).items()}
    ids, bare_ids = (filled(own, own) if own else [] for own in (prompt.ids, prompt.bare_ids))
    places = [place for place, token in enumerate(prompt.ids) if token == marker_id]
    growth = itertools.accumulate((len(filling) - 1 for filling in fillings), initial=0)
    starts = [places[ordinal] + shift for ordinal, shift in zip(ordinals, growth, strict=False)]
    return replace(prompt, ids=ids, bare_ids=bare_ids, media=prompt.media | types), starts
