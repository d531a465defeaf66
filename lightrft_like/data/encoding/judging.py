"""What a generative judge is shown, which is the same when it is trained and when it is used."""

import json
import re
from collections.abc import Iterator, Sequence

from lightrft_like.data.encoding.encoder import Encoder
from lightrft_like.data.layouts.messages import text_of
from lightrft_like.data.types import Example, Media, Message

_TAG = re.compile("<(/?answer)>", re.IGNORECASE)
Candidate = list[Message] | Media


def _noun(candidate: Candidate) -> str:
    return candidate.kind.capitalize() if isinstance(candidate, Media) else "Response"


def verdict_text(candidate: Candidate, label: float) -> str:
    verdict = "Both are equally good" if label == 0.5 else f"{_noun(candidate)} {2 - int(label)} is better"
    return f"<answer>{verdict}</answer>"


def comparison(
    encoder: Encoder, prompt: Example, candidates: Sequence[Candidate], instruction: str | None, criteria: str = ""
) -> Example:
    noun = _noun(candidates[0])
    first, second, tie = (verdict_text(candidates[0], label) for label in (1, 0, 0.5))
    question = instruction or f"Which {noun.lower()} is better? End with {first}, {second} or {tie}."
    shown = {f"{noun} {number}": candidate for number, candidate in enumerate(candidates, 1)}
    return _example(encoder, prompt, shown, f"Criteria: {criteria}\n\n{question}" if criteria else question)


def rubric(
    encoder: Encoder, prompt: Example, candidate: Candidate, instruction: str | None, scale: tuple[float, float]
) -> Example:
    question = f"How good is the response, from {scale[0]:g} to {scale[1]:g}? End with the number in <answer></answer>."
    return _example(encoder, prompt, {"Response": candidate}, instruction or question)


def _example(encoder: Encoder, prompt: Example, candidates: dict[str, Candidate], question: str) -> Example:
    """One user turn. If the question has a {prompt} slot, the prompt's text goes there and its media comes first."""
    parts = list(_transcript(encoder, prompt.messages, prompt.media))
    reference = prompt.columns.get("answer")
    question = question.replace("{answer}", encoder.inert("" if reference is None else str(reference)))
    if "{prompt}" in question:
        question = question.replace("{prompt}", "".join(part for part in parts if isinstance(part, str)))
        parts = [*prompt.media]
    else:
        parts = ["Prompt:\n", *parts, "\n\n"]
    for title, candidate in candidates.items():
        shown = [candidate] if isinstance(candidate, Media) else _transcript(encoder, candidate, [])
        # In the judge's own tags, a candidate's answer could be echoed as the verdict.
        parts += [f"{title}:\n", *(_TAG.sub(r"[\1]", p) if isinstance(p, str) else p for p in shown), "\n\n"]
    media = [part for part in parts if isinstance(part, Media)]
    encoder.check_media(media)
    turn = encoder.message("user", *parts, f"{question}\n")
    plain = not (encoder.has_template and encoder.config.chat_template)  # so no candidate can make it look rendered
    return Example([turn], media, text_of(turn["content"]), dict(prompt.columns), plain, origins=prompt.origins)


def _transcript(encoder: Encoder, messages: Sequence[Message], media: Sequence[Media]) -> Iterator[str | Media]:
    items = iter(media)
    for index, message in enumerate(messages):
        if len(messages) > 1:
            yield f"\n{message['role']}: " if index else f"{message['role']}: "
        if reasoning := message.get("reasoning_content"):
            yield encoder.inert(f"<think>{reasoning}</think>")
        content = message["content"]
        for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            yield encoder.inert(part["text"]) if part["type"] == "text" else next(items)
        for call in message.get("tool_calls") or ():
            yield encoder.inert(f"\nTool call: {json.dumps(call['function'], ensure_ascii=False)}")
    yield from items  # a prompt that came rendered has placeholders in its text, not parts
