"""Which tokens of a supervised row are trained: the assistant's turns, each with its end marker."""

import os.path
import re

import torch

from lightrft_like.data.encoding import Encoder
from lightrft_like.data.types import Example, Prompt, Rollout, RowError

_HEADER_TOKENS = 3


def supervised_sample(encoder: Encoder, example: Example) -> tuple[Prompt, Rollout]:
    """The whole row is the prompt, since media may come at any point; the rollout's mask reaches back into it."""
    if encoder.pretrained.seq2seq:
        return _translation(encoder, example)
    text, ids, spans = trained_spans(encoder, example)
    prompt = encoder.prompt(text, example.media) if example.media else Prompt(ids, text)
    mask = torch.zeros(len(prompt.ids), dtype=torch.bool)
    shift = 0  # how far expanding the media has moved the tokens; a turn holds none, so it moves whole
    for start, stop in spans:
        anchor = max(0, start - (_HEADER_TOKENS if encoder.is_chat(example) else 0))
        while prompt.ids[anchor + shift : stop + shift] != ids[anchor:stop]:
            shift += 1
            if stop + shift > len(prompt.ids):
                raise RowError("an assistant turn cannot be found again after the media was expanded")
        mask[start + shift : stop + shift] = True
    closing = missing_end(encoder, ids[spans[-1][1] - 1])
    return prompt, Rollout(closing, torch.cat([mask[1:], torch.ones(len(closing), dtype=torch.bool)]))


def _translation(encoder: Encoder, example: Example) -> tuple[Prompt, Rollout]:
    """For an encoder-decoder model: the last turn is the decoder's, and all before it the encoder's."""
    if len(example.messages) < 2:
        raise RowError("an encoder-decoder model needs a prompt and a completion")
    ids = encoder.tokenize(encoder.content(example.messages[-1]))["input_ids"]
    ids += missing_end(encoder, ids[-1])
    return encoder.prompt(encoder.render(example, example.messages[:-1]), []), Rollout(ids, torch.ones(len(ids)).bool())


def trained_spans(encoder: Encoder, example: Example) -> tuple[str, list[int], list[tuple[int, int]]]:
    """The row's text, its ids with media unexpanded, and where among those each trained turn begins and ends."""
    text = encoder.render(example)
    encoded = encoder.tokenize(text, offsets=True)
    ids, ends = encoded["input_ids"], [end for _, end in encoded["offset_mapping"]]
    if not (spans := _spans(encoder, example, text, ids, ends)):
        raise RowError("nothing to train on: every assistant turn is empty or has weight 0")
    return text, ids, spans


def missing_end(encoder: Encoder, last: int) -> list[int]:
    """A row that does not end in an end marker would never teach the model to stop."""
    eos = encoder.tokenizer.eos_token_id
    return [] if last in encoder.pretrained.control_ids or eos is None else [eos]


def _spans(encoder: Encoder, example: Example, text: str, ids: list[int], ends: list[int]) -> list[tuple[int, int]]:
    spans = []
    for index, message in enumerate(example.messages):
        if message["role"] != "assistant" or message.get("weight") == 0:
            continue
        before = encoder.render(example, example.messages[:index]) if index else ""
        begin = len(os.path.commonprefix([before, text]))  # noqa: RUF071 - these are not paths
        found, visible = _locate(encoder.content(message), text, begin)
        if found < 0:
            raise RowError("the chat template rewrites an assistant turn, so its tokens cannot be marked")
        start = next((i for i, end in enumerate(ends) if end > begin), len(ids))
        stop = next((i + 1 for i in range(start, len(ids)) if ends[i] >= found + len(visible)), start)
        for i in range(stop - 1, len(ids)):  # on to the end marker, past white space or tool calls
            if ids[i] in encoder.pretrained.eos_ids or (i == stop and ids[i] in encoder.pretrained.control_ids):
                stop = i + 1
                break
            if text[found + len(visible) : ends[i]].strip() and not message.get("tool_calls"):
                break
        if stop > start:
            spans.append((start, stop))
    return spans


def _locate(content: str, text: str, begin: int) -> tuple[int, str]:
    """Where a turn's visible part is. Reasoning templates reformat the thinking before it, or drop it."""
    thinking, _, visible = content.rpartition("</think>")
    thinking = thinking.replace("<think>", "").strip()
    kept = re.compile(rf"\s*(<think>)?\s*{re.escape(thinking)}\s*</think>").match(text, begin)
    return text.find(visible.strip(), kept.end() if kept else begin), visible.strip()
