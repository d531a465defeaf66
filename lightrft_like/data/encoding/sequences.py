"""From a conversation to token sequences, each with a mask of the tokens that are trained."""

import os.path
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from lightrft_like.data.encoding.encoder import Encoder
from lightrft_like.data.encoding.splicing import extended, shortened, spliced_with_starts
from lightrft_like.data.types import Example, Media, Prompt, Rollout, RowError


@dataclass
class TokenSequence:
    ids: list[int] = field(default_factory=list)  # with one placeholder for each item of media
    mask: list[bool] = field(default_factory=list)  # like `ids`: whether the token is trained
    pieces: list[str | list[int]] = field(default_factory=list)  # a context's text and trained ids, in turn
    text: str = ""
    media: list[Media] = field(default_factory=list)

    def add(self, context: str, context_ids: list[int], trained_ids: list[int]) -> None:
        self.ids += context_ids + trained_ids
        self.mask += [False] * len(context_ids) + [True] * len(trained_ids)
        self.pieces += [context, trained_ids]


def supervised_samples(encoder: Encoder, example: Example, single: bool = False) -> tuple[Prompt, list[Rollout]]:
    """A row as a group. A new sequence begins wherever the template rewrites a turn, unless it must be `single`."""
    if encoder.pretrained.seq2seq:
        return _translation(encoder, example)
    return grouped(encoder, trained_sequences(encoder, example, single))


def _translation(encoder: Encoder, example: Example) -> tuple[Prompt, list[Rollout]]:
    """For an encoder-decoder model: the last turn is the decoder's, and all before it the encoder's."""
    if len(example.messages) < 2:
        raise RowError("an encoder-decoder model needs a prompt and a completion")
    *earlier, last = example.messages
    ids = encoder.tokenizer(encoder.chat.continuing("", last), add_special_tokens=False, verbose=False)["input_ids"]
    prompt = encoder.prompt(encoder.render(replace(example, messages=earlier)), [])
    return prompt, [Rollout(ids, torch.ones(len(ids), dtype=torch.bool))]


def trained_sequences(encoder: Encoder, example: Example, single: bool) -> list[TokenSequence]:
    sequences: list[TokenSequence] = []
    for turn in encoder.trained_turns(example, append_only=single):
        if not (sequences and turn.context.startswith(sequences[-1].text)):
            sequences.append(TokenSequence())
        sequence = sequences[-1]
        context = turn.context[len(sequence.text) :]
        sequence.add(context, *_split_ids(encoder, sequence.ids, context, turn.completion))
        sequence.text, sequence.media = turn.context + turn.completion, example.media[: turn.media]
    return sequences


def scored_sequence(encoder: Encoder, example: Example) -> TokenSequence:
    """For a scalar model. A spare token follows the text, so that the last state is read as that token's prediction."""
    sequence = TokenSequence(text=encoder.transcript(example), media=example.media)
    sequence.add(sequence.text, encoder.tokenize(sequence.text), [0])
    return sequence


def _split_ids(encoder: Encoder, before: list[int], context: str, completion: str) -> tuple[list[int], list[int]]:
    """The context has the very ids that it has when the model samples, even if a token could span the boundary."""

    def encode(text: str) -> list[int]:
        return encoder.continuation(text, after=before[-1]) if before else encoder.tokenize(text)

    context_ids, whole = encode(context), encode(context + completion)
    if whole[: len(context_ids)] == context_ids:
        return context_ids, whole[len(context_ids) :]
    return context_ids, encoder.continuation(completion)


def grouped(encoder: Encoder, sequences: Sequence[TokenSequence]) -> tuple[Prompt, list[Rollout]]:
    """The sequences as one group, whose prompt is what they all begin with."""
    first = sequences[0]
    if len(sequences) == 1:
        prompt, rollout = _by_itself(encoder, first)
        return prompt, [rollout]
    common = len(os.path.commonprefix([sequence.ids for sequence in sequences]))  # noqa: RUF071 - not paths
    shared = min(common, *(sequence.mask.index(True) for sequence in sequences))
    media_differs = any(
        len(sequence.media) != len(first.media)
        or encoder.pretrained.placeholder_ids.intersection(sequence.ids[shared:-1])
        for sequence in sequences
    )
    if shared == 0 or media_differs:
        alone = [_by_itself(encoder, sequence) for sequence in sequences]
        return alone[0][0], [alone[0][1], *(replace(rollout, context=prompt) for prompt, rollout in alone[1:])]
    prompt = Prompt(first.ids[:shared], first.text)
    if first.media:
        opening = encoder.prompt(str(first.pieces[0]), first.media)
        prompt = shortened(opening, len(opening.bare_ids) - shared)
    return prompt, [_rollout(sequence.ids[shared:], sequence.mask) for sequence in sequences]


def _by_itself(encoder: Encoder, sequence: TokenSequence) -> tuple[Prompt, Rollout]:
    """All but the last token is the prompt, since media may come at any point. The mask reaches back into it."""
    prompt, mask = Prompt(sequence.ids[:-1], sequence.text), sequence.mask
    if sequence.media:
        *pieces, last = sequence.pieces
        assert isinstance(last, list)
        expanded, starts = spliced_with_starts(encoder, pieces, sequence.media)
        prompt = replace(extended(expanded, last[:-1]), text=sequence.text)
        mask = [False] * (len(prompt.ids) + 1)
        for start, trained in zip([*starts, len(expanded.ids)], sequence.pieces[1::2], strict=True):
            mask[start : start + len(trained)] = [True] * len(trained)
    if not any(mask[1:]):
        raise RowError("nothing to train on: it has a single token")
    return prompt, _rollout(sequence.ids[-1:], mask[1:])  # nothing predicts the first token


def _rollout(ids: list[int], mask: list[bool]) -> Rollout:
    """A rollout's mask is aligned with the end of its sequence, and covers at least its own ids."""
    start = min(mask.index(True), len(mask) - len(ids))
    return Rollout(ids, torch.tensor(mask[start:]))
