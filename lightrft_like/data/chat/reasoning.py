"""How a model marks its reasoning, and how that maps to and from `<think>...</think>`."""

import os.path
import re
from dataclasses import dataclass
from functools import cached_property

from lightrft_like.data.chat.template import ANSWER, QUESTION, REASONING, Kwargs, Template, words_of
from lightrft_like.data.types import Message

OPEN, CLOSE = "<think>", "</think>"
_FIELDS = ("reasoning_content", "thinking", "reasoning")  # where templates look for a turn's reasoning
_SWITCHES = ("enable_thinking", "thinking")
# Some templates never write reasoning, and only strip it. Those get the first pair here that they mention.
_KNOWN = (("<|channel>thought\n", "\n<channel|>"), ("[THINK]", "[/THINK]"), (f"{OPEN}\n", f"\n{CLOSE}\n\n"))
_KNOWN_MARK = re.compile("|".join(re.escape(mark.strip()) for pair in _KNOWN for mark in pair))


@dataclass(frozen=True)
class ReasoningFormat:
    open: str  # before the reasoning, with the template's own white space
    close: str  # after it
    answer_open: str  # before the answer, in families that give the answer a channel too
    remark_open: str  # likewise, before text that comes with tool calls
    field: str | None  # the message key that the template reads it from; None if it stands in the content
    switch: str | None  # the template's variable that turns thinking on and off
    native: bool  # the template knows of reasoning; otherwise `<think>` is ordinary text to it

    @property
    def uses_think_tags(self) -> bool:
        return (self.open.strip(), self.close.strip(), self.answer_open) == (OPEN, CLOSE, "")

    def block(self, reasoning: str) -> str:
        return self.open + reasoning + self.close

    def is_opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.open.strip())

    def of(self, message: Message) -> str:
        """The message's reasoning, whether it has a field for it or holds it in its content."""
        if message["role"] != "assistant":
            return ""
        return self.separated(message).get("reasoning_content") or ""

    def separated(self, turn: Message) -> Message:
        """The turn with reasoning that stood in its content moved to `reasoning_content`."""
        reasoning, closed, answer = words_of(turn).partition(CLOSE)
        tagged = reasoning.lstrip().startswith(OPEN)
        # Data sampled from a template that opens the block has only the closing tag. Within a sentence it is a word.
        mentioned = reasoning.endswith((" ", "`", "'", '"')) and not answer.startswith("\n")
        if not closed or not (tagged or (self.native and OPEN not in reasoning and not mentioned)):
            return turn
        texts = (turn.get("reasoning_content"), reasoning.strip().removeprefix(OPEN).strip())
        return without_reasoning(turn) | {
            "content": answer.lstrip(),
            "reasoning_content": "\n\n".join(filter(None, texts)),
        }

    def with_remark_as_reasoning(self, turn: Message) -> Message:
        """gpt-oss's template puts text beside a tool call in the reasoning channel, and takes only one of the two."""
        if self.remark_open != self.open or not turn.get("tool_calls"):
            return turn
        turn = self.separated(turn)
        texts = (turn.get("reasoning_content"), words_of(turn))
        return turn | {"content": "", "reasoning_content": "\n\n".join(filter(None, texts))}

    def for_template(self, turn: Message) -> Message:
        """The turn with its reasoning where this template looks for it."""
        if self.field or not self.uses_think_tags:
            turn = self.separated(turn)
        if not (reasoning := turn.get("reasoning_content")):
            return without_reasoning(turn)
        if self.field:
            return without_reasoning(turn) | {self.field: reasoning}
        return without_reasoning(turn) | {"content": self.block(reasoning) + words_of(turn)}

    def without_empty_block(self, text: str) -> str:
        """Templates begin a reply that has no reasoning with an empty block, or with only its closing mark."""
        rest = text.lstrip().removeprefix(self.open.strip()).lstrip()
        return rest.removeprefix(self.close.strip()).lstrip() if rest.startswith(self.close.strip()) else text

    @cached_property
    def marks(self) -> list[str]:
        return [mark.strip() for mark in (self.open, self.close, self.answer_open, self.remark_open) if mark.strip()]

    def _with_plain_headers(self, response: str) -> str:
        """gpt-oss writes more channels and more words in a header than its template does. The first word counts."""
        parts = re.fullmatch(r"(<[^<>]+>)(\w+)(<[^<>]+>)", self.open)
        if not parts:
            return response
        start, reasoning_channel, end = parts.groups()

        def plain(header: re.Match[str]) -> str:
            channel, words, ended = header.groups()
            if not ended:
                return ""  # the response stops inside the header
            if channel == reasoning_channel:
                return self.open
            return self.answer_open + "".join(word + " " for word in words.split() if "=" in word)  # a call's recipient

        return re.sub(rf"{re.escape(start)}\s*(\w*)(.{{0,200}}?)(?:({re.escape(end)})|\Z)", plain, response)

    def tagged(self, response: str, opened: bool) -> str:
        """A response with `<think>` tags in place of this family's marks. `opened`: the prompt began the reasoning."""
        if self.uses_think_tags:
            return OPEN + response if opened else response
        response = self._with_plain_headers(response)
        pieces = re.split(f"({'|'.join(map(re.escape, self.marks))})", response)
        marks, texts = [self.open.strip() if opened else "", *pieces[1::2]], pieces[0::2]
        result, inside = [], False
        for mark, text in zip(marks, texts, strict=True):
            was_inside, inside = inside, mark == self.open.strip()
            if was_inside:
                result.append(CLOSE)
            elif mark == self.close.strip() and result[-1].strip():  # it also stands between two parts of an answer
                result.append("\n")
            # A closing tag that the model spells out must not pass for the end of its reasoning.
            result.append(OPEN + text.strip().replace(CLOSE, "[/think]") if inside else text)
        return "".join(result).replace(CLOSE + OPEN, "\n\n")


def is_unfinished(text: str) -> bool:
    return text.lstrip().startswith(OPEN) and CLOSE not in text


def without_reasoning(turn: Message) -> Message:
    return {key: value for key, value in turn.items() if key != "reasoning_content"}


def reply_header(template: Template, kwargs: Kwargs) -> str:
    """What stands between a question and any reply, up to where the reasoning may begin."""
    reply = {"role": "assistant", "content": ANSWER}
    probes: tuple[list[Message], ...] = ([], [reply], [reply, {"role": "user", "content": "."}])
    texts = [text for turns in probes if (text := template.after_question(turns, kwargs))]
    header = os.path.commonprefix(texts)  # noqa: RUF071 - not paths
    if any(text != header for text in texts[:1]):
        header = re.sub(r"<[^<>]*\Z", "", header)  # two different tags begin alike
    return _KNOWN_MARK.split(header)[0]


def learn_reasoning(template: Template, call_turn: Message | None) -> ReasoningFormat:
    """`call_turn` is a reply with a tool call, since some templates write reasoning only before one."""
    switch = next((name for name in _SWITCHES if _is_switch(template, name)), None)
    kwargs = {switch: True} if switch else {}
    header = reply_header(template, kwargs)

    def written(turn: Message) -> str:
        return template.after_question([turn], kwargs).removeprefix(header)

    reply = {"role": "assistant", "content": ANSWER}
    before_answer = written(reply).partition(ANSWER)[0]
    for field in _FIELDS:
        opening, found, rest = written(reply | {field: REASONING}).partition(REASONING)
        if found and opening.strip():
            closing = rest.partition(ANSWER)[0]
            has_channel = closing.endswith(before_answer) and before_answer.strip() not in ("", closing.strip())
            answer_open = before_answer if has_channel else ""
            remark_open = ""
            if has_channel and call_turn and ANSWER in (remark := written(call_turn | {"content": ANSWER})):
                remark_open = remark.partition(ANSWER)[0]
            closing = closing.removesuffix(answer_open)
            return ReasoningFormat(opening, closing, answer_open, remark_open, field, switch, native=True)

    call_field = None
    if call_turn:
        call_field = next((field for field in _FIELDS if REASONING in written(call_turn | {field: REASONING})), None)
    mentioned = [pair for pair in _KNOWN if any(mark.strip() in template.source for mark in pair)]
    opening, closing = (mentioned or _KNOWN[-1:])[0]
    if template.after_question([], kwargs).endswith(OPEN):  # this family puts no line breaks round its reasoning
        opening, closing = OPEN, CLOSE
    return ReasoningFormat(opening, closing, "", "", call_field, switch, native=bool(mentioned))


def _is_switch(template: Template, name: str) -> bool:
    if name not in template.variables:
        return False
    on, off = (template.probe([], {name: value}) for value in (True, False))
    return QUESTION in on and on != off
