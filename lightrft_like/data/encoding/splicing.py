"""Building a prompt from text and token ids in turn, so that sampled tokens are never tokenised again."""

import itertools
from dataclasses import replace
from typing import Any

import torch

from lightrft_like.data.encoding.encoder import Encoder
from lightrft_like.data.types import Media, Prompt, RowError


def _token_types(prompt: Prompt) -> dict[str, Any]:
    """The processor's outputs that have a value for each token, [1, tokens], and so must follow the ids."""
    return {name: value for name, value in prompt.media.items() if name.endswith("token_type_ids")}


def shortened(prompt: Prompt, count: int) -> Prompt:
    """Without its last `count` tokens, which are text."""
    end = len(prompt.ids) - count
    bare_end = len(prompt.bare_ids) - count
    types = {name: value[:, :end] for name, value in _token_types(prompt).items()}
    return replace(prompt, ids=prompt.ids[:end], bare_ids=prompt.bare_ids[:bare_end], media=prompt.media | types)


def extended(prompt: Prompt, ids: list[int]) -> Prompt:
    """With more tokens of text."""
    types = {name: torch.nn.functional.pad(value, (0, len(ids))) for name, value in _token_types(prompt).items()}
    bare_ids = prompt.bare_ids + ids if prompt.bare_ids else []
    return replace(prompt, ids=prompt.ids + ids, bare_ids=bare_ids, media=prompt.media | types)


def spliced(encoder: Encoder, pieces: list[str | list[int]], media: list[Media], added: list[Media]) -> Prompt:
    """A prompt that remembers its `pieces` and the media `added` to the row's, so that it can be made again."""
    return replace(spliced_with_starts(encoder, pieces, media + added)[0], pieces=pieces, added=added)


def spliced_with_starts(
    encoder: Encoder, pieces: list[str | list[int]], media: list[Media]
) -> tuple[Prompt, list[int]]:
    """`pieces` are text and ids in turn, with text first and last. Also gives where each piece of ids begins.

    The processor must see all media at once. So it gets the texts joined by EOS, which no tokenizer merges with its
    neighbours, and each of those separators is then replaced by its piece of ids.
    """
    texts = [piece for piece in pieces if isinstance(piece, str)]
    inserts = [piece for piece in pieces if not isinstance(piece, str)]
    eos = encoder.tokenizer.eos_token or ""
    prompt = encoder.prompt(eos.join(texts), media)
    # The texts may hold EOS themselves, so count which of its occurrences are the separators.
    separators = [count - 1 for count in itertools.accumulate(text.count(eos) + 1 for text in texts[:-1])]

    def separator_positions(ids: list[int]) -> list[int]:
        positions = [position for position, token in enumerate(ids) if token == encoder.tokenizer.eos_token_id]
        if separators and len(positions) <= separators[-1]:
            raise RowError("the tokenizer does not keep its end marker as one token")
        return [positions[index] for index in separators]

    positions = separator_positions(prompt.ids)
    ids = _replaced(prompt.ids, positions, inserts)
    bare_ids = _replaced(prompt.bare_ids, separator_positions(prompt.bare_ids), inserts) if prompt.bare_ids else []
    text_types = [[0] * len(insert) for insert in inserts]
    types = {
        name: value.new_tensor([_replaced(value[0].tolist(), positions, text_types)])
        for name, value in _token_types(prompt).items()
    }
    shifts = itertools.accumulate((len(insert) - 1 for insert in inserts), initial=0)
    starts = [position + shift for position, shift in zip(positions, shifts, strict=False)]
    return replace(prompt, ids=ids, bare_ids=bare_ids, media=prompt.media | types), starts


def _replaced(values: list[int], positions: list[int], inserts: list[list[int]]) -> list[int]:
    result = list(values)
    for position, insert in reversed(list(zip(positions, inserts, strict=True))):
        result[position : position + 1] = insert
    return result
