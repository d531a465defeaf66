"""Pair -> what each trainer sees of it, and the tokens of conversations that are scored or compared."""

from collections.abc import Sequence
from dataclasses import replace

from lightrft_like.data.encoding.encoder import Encoder
from lightrft_like.data.encoding.judging import comparison, verdict_text
from lightrft_like.data.encoding.sequences import grouped, scored_sequence, trained_sequences
from lightrft_like.data.encoding.splicing import spliced
from lightrft_like.data.layouts.messages import text_of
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
    prompt = pair.prompt
    if task == "replies" and encoder.chat.reasoning.switch:  # both sides answer one prompt, with thinking on or off
        turns = [turn for candidate in pair.candidates if isinstance(candidate, list) for turn in candidate]
        kwargs = encoder.chat.with_thinking(turns, encoder.template_kwargs(prompt))
        prompt = replace(prompt, template_kwargs=dict(kwargs))
    sides = [with_candidate(encoder, prompt, candidate) for candidate in pair.candidates]
    return replace(pair.prompt, sides=sides, labels=pair.labels, margin=pair.margin)


def _for_judge(encoder: Encoder, pair: Pair, task: Task, swapped: bool) -> Example | None:
    critique = pair.critique if task == "supervised" else ""
    if swapped and critique:
        return None  # its reasons name the sides
    label = pair.labels["preference"]
    candidates = pair.candidates
    if swapped:
        label = 1 - label
        candidates = candidates[::-1]
    example = comparison(encoder, pair.prompt, candidates, encoder.config.instruction, pair.criteria)
    right_verdict = verdict_text(candidates[0], label)
    example.columns["answer"] = right_verdict

    def answered(text: str) -> Example:
        return with_candidate(encoder, example, [{"role": "assistant", "content": text}])

    if task == "supervised":
        return answered(f"{critique}\n{right_verdict}".strip())
    if task == "replies":  # DPO prefers the right verdict to the wrong one
        wrong_verdict = verdict_text(candidates[0], 1 - label)
        return replace(example, sides=[answered(right_verdict), answered(wrong_verdict)], labels={"preference": 1})
    return example


def with_candidate(encoder: Encoder, prompt: Example, candidate: list[Message] | Media) -> Example:
    """A reply follows the prompt, and only it is trained. Generated media joins the prompt's last turn."""
    messages = [message | {"weight": 0} for message in prompt.messages]
    if not isinstance(candidate, Media):
        replies = [m | encoder.message(m["role"], text_of(m["content"])) for m in candidate]
        return replace(prompt, messages=messages + replies, prefilled=False)
    last = prompt.messages[-1]
    text = text_of(last["content"])
    if instruction := encoder.config.instruction:
        text = instruction.replace("{prompt}", text) if "{prompt}" in instruction else f"{instruction}\n{text}"
    shown = [part for part in last["content"] if part["type"] != "text"]
    turn = last | {"content": shown + encoder.message("user", candidate, text)["content"]}
    return replace(prompt, messages=[*messages[:-1], turn], media=[*prompt.media, candidate])


def pair_samples(encoder: Encoder, sides: Sequence[Example], scalar: bool) -> tuple[Prompt, list[Rollout]]:
    """The sides as one group, which shares the tokens that they begin with. They get a `scalar` score, or log-probs."""
    media_differs = any(a is not b for side in sides for a, b in zip(side.media, sides[0].media, strict=True))
    if media_differs:  # the candidates are generated media, so each side has a prompt of its own
        first, *others = [spliced(encoder, [encoder.transcript(s)], s.media[:-1], s.media[-1:]) for s in sides]
        return first, [read_at_end([]), *(replace(read_at_end([]), context=prompt) for prompt in others)]
    if scalar:
        return grouped(encoder, [scored_sequence(encoder, side) for side in sides])
    sequences = [sequence for side in sides for sequence in trained_sequences(encoder, side, single=True)]
    if any(sequence.mask[0] for sequence in sequences):
        raise RowError("it has no prompt, and its two sides do not begin alike")
    return grouped(encoder, sequences)
