"""Pair -> what each trainer sees of it, and the tokens of conversations that are scored or compared."""

import os.path
from collections.abc import Sequence
from dataclasses import replace

import torch

from lightrft_like.data.encoding import Encoder
from lightrft_like.data.judging import comparison, verdict_text
from lightrft_like.data.layouts import text_of
from lightrft_like.data.splicing import shortened, spliced
from lightrft_like.data.targets import missing_end, trained_spans
from lightrft_like.data.types import Example, Media, Message, Pair, Prompt, Rollout, RowError, Task, read_at_end


def pair_example(encoder: Encoder, pair: Pair, task: Task, swapped: bool) -> Example | None:
    """None if the task can learn nothing from it."""
    encoder.check_media([candidate for candidate in pair.candidates if isinstance(candidate, Media)])
    label = pair.labels.get("preference")
    if task != "scores" and (label is None or (task == "replies" and label == 0.5)):
        return None
    if encoder.config.judge:
        return _for_judge(encoder, pair, task, swapped)
    if task == "replies" and isinstance(pair.candidates[0], Media):
        raise RowError("its candidates are media, which the model does not write; with data.judge, it learns to judge")
    sides = [with_candidate(encoder, pair.prompt, candidate) for candidate in pair.candidates]
    return replace(pair.prompt, sides=sides, labels=pair.labels, margin=pair.margin)


def _for_judge(encoder: Encoder, pair: Pair, task: Task, swapped: bool) -> Example | None:
    critique = pair.critique if task == "supervised" else ""
    if swapped and critique:
        return None  # its reasons name the sides
    label, candidates = pair.labels["preference"], pair.candidates
    if swapped:
        label, candidates = 1 - label, candidates[::-1]
    example = comparison(encoder, pair.prompt, candidates, encoder.config.instruction, pair.criteria)
    example.columns["answer"] = right = verdict_text(candidates[0], label)
    if task == "supervised":
        return with_candidate(encoder, example, [{"role": "assistant", "content": f"{critique}\n{right}".strip()}])
    if task == "replies":
        verdicts = (
            [{"role": "assistant", "content": text}] for text in (right, verdict_text(candidates[0], 1 - label))
        )
        return replace(example, sides=[with_candidate(encoder, example, v) for v in verdicts], labels={"preference": 1})
    return example


def with_candidate(encoder: Encoder, prompt: Example, candidate: list[Message] | Media) -> Example:
    """A reply follows the prompt, and only it is trained. Generated media joins the prompt's last turn."""
    messages = [message | {"weight": 0} for message in prompt.messages]
    if not isinstance(candidate, Media):
        replies = [m | encoder.message(m["role"], encoder.inert(text_of(m["content"]))) for m in candidate]
        return replace(prompt, messages=messages + replies, prefilled=False)
    earlier, last = messages[:-1], prompt.messages[-1]
    text = text_of(last["content"])
    if instruction := encoder.config.instruction:
        text = instruction.replace("{prompt}", text) if "{prompt}" in instruction else f"{instruction}\n{text}"
    shown = [part for part in last["content"] if part["type"] != "text"]
    turn = last | {"content": shown + encoder.message("user", candidate, text)["content"]}
    return replace(prompt, messages=[*earlier, turn], media=[*prompt.media, candidate])


def pair_samples(encoder: Encoder, sides: Sequence[Example], scalar: bool) -> tuple[Prompt, list[Rollout]]:
    """The sides as one group, which shares the tokens that they begin with.

    A side that is to get a `scalar` score ends in one spare token, so that its last state is read as a prediction.
    """
    if any(a is not b for side in sides for a, b in zip(side.media, sides[0].media, strict=True)):
        texts = [scored_text(encoder, side) for side in sides]
        own = [spliced(encoder, [text], s.media[:-1], s.media[-1:]) for text, s in zip(texts, sides, strict=True)]
        return own[0], [replace(read_at_end([]), context=prompt if index else None) for index, prompt in enumerate(own)]
    if scalar:
        texts = [scored_text(encoder, side) for side in sides]
        ids, spans = [encoder.tokenize(text)["input_ids"] for text in texts], []
    else:
        found = [trained_spans(encoder, side) for side in sides]
        texts, ids, spans = [own[0] for own in found], [own[1] for own in found], [own[2] for own in found]
    shared = min([len(os.path.commonprefix(ids)), *(own[0][0] for own in spans)])  # noqa: RUF071 - not paths
    if shared == 0:  # without a BOS or a prompt, sides may have nothing in common
        if not scalar:
            raise RowError("it has no prompt, and its two sides do not begin alike")
        return Prompt(ids[0]), [
            replace(read_at_end([]), context=Prompt(own, pieces=[t])) for own, t in zip(ids, texts, strict=True)
        ]
    prompt = Prompt(ids[0][:shared], texts[0])
    if sides[0].media:
        prompt = shortened(encoder.prompt(texts[0], sides[0].media), len(ids[0]) - shared)
    if scalar:
        return prompt, [read_at_end(own[shared:]) for own in ids]
    return prompt, [_reply(encoder, own, trained, shared) for own, trained in zip(ids, spans, strict=True)]


def scored_text(encoder: Encoder, example: Example) -> str:
    """A reply ends as the model's template ends one, even if it was cut off or the prompt came rendered."""
    text = encoder.render(example)
    if encoder.is_chat(example) or example.messages[-1]["role"] != "assistant":
        return text
    return text + (encoder.closing if encoder.is_rendered(text) else encoder.tokenizer.eos_token or "")


def _reply(encoder: Encoder, ids: list[int], spans: list[tuple[int, int]], shared: int) -> Rollout:
    end = spans[-1][1]
    reply = ids[shared:end] + missing_end(encoder, ids[end - 1])
    mask = torch.zeros(len(reply), dtype=torch.bool)
    for start, stop in [*spans, (end, shared + len(reply))]:
        mask[start - shared : stop - shared] = True
    return Rollout(reply, mask)
