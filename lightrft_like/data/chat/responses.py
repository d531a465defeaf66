"""Reading a sampled response: its text for rewards, or its reasoning, answer and tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lightrft_like.data.chat.reasoning import OPEN, is_unfinished
from lightrft_like.data.chat.replies import ReplyWriter
from lightrft_like.data.chat.response_template import learn_response_template
from lightrft_like.data.chat.template import Tools
from lightrft_like.data.chat.tokens import SpecialTokens, any_of
from lightrft_like.data.chat.tool_calls import ARGUMENTS, NAME, PROBE_TOOL, ToolCall, read_calls


@dataclass(frozen=True)
class Response:
    reasoning: str
    answer: str  # empty if the reasoning never ended
    tool_calls: list[ToolCall]


@dataclass(frozen=True)
class CallParser:
    response_template: dict[str, Any]  # for transformers' parser
    suffix: str  # a tokenizer's own template may close a call at the stop token, so that is put back

    def read(self, text: str, tools: Tools) -> tuple[str, list[ToolCall]]:
        return read_calls(text + self.suffix, self.response_template, tools)


class ResponseReader:
    def __init__(self, tokenizer: Any, tokens: SpecialTokens, writer: ReplyWriter, reply_header: str) -> None:
        self.tokenizer, self.tokens, self.writer = tokenizer, tokens, writer
        self.reasoning, self.reply_header = writer.reasoning, reply_header
        controls = {token: index for token, index in tokens.ids.items() if index in tokens.control_ids}
        self._controls = any_of(controls)
        # Control tokens that mark reasoning must outlast decoding, until they have become tags.
        in_marks = {token: index for token, index in controls.items() if token in "".join(self.reasoning.marks)}
        self._hidden_ids = (tokens.control_ids - set(in_marks.values())) | tokens.stop_ids
        self._stray_marks = any_of(in_marks)

    def text(self, ids: Sequence[int], prompt: str, stops: Sequence[str], growing: bool) -> str:
        text = self._decode([token for token in ids if token not in self._hidden_ids])
        text = text[: min((text.find(stop) + len(stop) for stop in stops if stop in text), default=None)]
        if growing and not self.reasoning.uses_think_tags:
            beginnings = [mark[:end] for mark in self.reasoning.marks for end in range(1, len(mark))]
            text = text.removesuffix(max(filter(text.endswith, beginnings), key=len, default="")).rstrip()
        if self.reasoning.is_opened_by(prompt):
            text = prompt[len(prompt.rstrip()) :] + text  # the line break after the tag
        return self._stray_marks.sub("", self.reasoning.tagged(text, self._ends_in_reasoning(prompt)))

    def parse(self, ids: Sequence[int], prompt: str, tools: Tools) -> Response:
        if ids and ids[-1] in self.tokens.stop_ids:
            ids = ids[:-1]
        text = self.reasoning.tagged(self._decode(ids), self._ends_in_reasoning(prompt))
        if is_unfinished(text):
            return Response(text.strip().removeprefix(OPEN).strip(), "", [])
        turn = self.reasoning.separated({"role": "assistant", "content": text})
        answer = turn["content"]
        calls: list[ToolCall] = []
        if tools and self.call_parser:
            answer, calls = self.call_parser.read(answer, tools)
        return Response(turn.get("reasoning_content", ""), self._controls.sub("", answer).strip(), calls)

    @cached_property
    def call_parser(self) -> CallParser | None:
        """With the tokenizer's own response template, or else a learnt one. It must read a made-up call back."""
        calls = self.writer.renderer.calls
        if not calls.writes:
            return None
        stop_token = self.tokens.endings.call.token
        written = self.reasoning.without_empty_block(self.writer.written(calls.probe_turn(), {}))
        probe = self.reasoning.tagged(written.removesuffix(stop_token), opened=False)
        candidates = [
            (getattr(self.tokenizer, "response_template", None), stop_token),
            (learn_response_template(probe), ""),
        ]
        for parser in (CallParser(template, suffix) for template, suffix in candidates if template):
            _, parsed = parser.read(probe, [PROBE_TOOL])
            if [(call.name, call.arguments) for call in parsed] == [(NAME, ARGUMENTS)]:
                return parser
        return None

    def _decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _ends_in_reasoning(self, prompt: str) -> bool:
        """The template may have opened the reasoning, or the row may have begun it."""
        if self.reasoning.is_opened_by(prompt):
            return True
        if not self.reply_header.strip() or self.reply_header not in prompt:
            return False
        begun = prompt.rpartition(self.reply_header)[2].lstrip()
        return begun.startswith(self.reasoning.open.strip()) and self.reasoning.close.strip() not in begun
