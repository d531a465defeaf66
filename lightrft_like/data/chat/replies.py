"""The text that the model would write for one assistant turn, given the prompt before it."""

import json
from functools import lru_cache

from lightrft_like.data.chat.endings import Ending, Endings
from lightrft_like.data.chat.reasoning import reply_header, without_reasoning
from lightrft_like.data.chat.rendering import Renderer
from lightrft_like.data.chat.template import ANSWER, QUESTION, Kwargs, words_of
from lightrft_like.data.types import Message, RowError


class ReplyWriter:
    """It renders the turn after a made-up question, where no rewriting of the history can touch it."""

    def __init__(self, renderer: Renderer, endings: Endings) -> None:
        self.renderer, self.endings = renderer, endings
        self.reasoning = renderer.reasoning
        self._cached_generation_prompt = lru_cache(maxsize=64)(self._learn_generation_prompt)

    def completion(self, turn: Message, context: str, kwargs: Kwargs) -> str:
        """The template's own text of the turn where that continues `context`; otherwise it is put together here."""
        reasoning = self.reasoning.of(turn)
        is_open = self.reasoning.is_opened_by(context)
        is_closed = self._is_closed_by(context, kwargs)
        if reasoning and is_closed:
            raise RowError("a reply has reasoning, but the chat template has thinking off; see chat_template_kwargs")

        # After a tool's result, some templates begin the reply otherwise than after a question.
        begun = self.begun(kwargs)
        as_after_question = context.endswith(begun) if begun.strip() else not (is_open or is_closed)
        if as_after_question and self.writes_whole(turn, kwargs):
            written = self.written(turn, kwargs)
            if written.startswith(begun):
                return written.removeprefix(begun)

        written = self._without_reasoning(turn, kwargs)
        if as_after_question and not reasoning and written.startswith(begun):
            return written.removeprefix(begun)
        answer = self.reasoning.without_empty_block(written)
        if is_open:
            return reasoning + self.reasoning.close + answer
        return self.reasoning.block(reasoning) + answer if reasoning else answer

    def written(self, turn: Message, kwargs: Kwargs) -> str:
        """The turn as the template writes it after a question: from the header's end to the stop token."""
        whole = self.renderer.render([{"role": "user", "content": QUESTION}, turn], False, None, kwargs)
        text = whole.partition(QUESTION)[2]
        header, _ = self._generation_prompt(kwargs)
        if not text.startswith(header):
            raise RowError("the model's chat template begins this reply otherwise than it begins one for sampling")
        return self.ending(turn).finish(text.removeprefix(header))

    def writes_whole(self, turn: Message, kwargs: Kwargs) -> bool:
        """Some templates drop the reasoning even of the last turn, and with it all that precedes a closing tag."""
        bare = without_reasoning(self.reasoning.separated(turn))
        if self._drops_text(bare) or (self.reasoning.native and self.reasoning.close.strip() in words_of(bare)):
            return False
        if not self.reasoning.of(turn):
            return True
        return self.written(turn, kwargs).split() != self.written(bare, kwargs).split()

    def ending(self, turn: Message) -> Ending:
        return self.endings.call if turn.get("tool_calls") else self.endings.reply

    def begun(self, kwargs: Kwargs) -> str:
        """What the generation prompt holds of the reply itself, such as `<think>`."""
        return self._generation_prompt(kwargs)[1]

    def _without_reasoning(self, turn: Message, kwargs: Kwargs) -> str:
        bare = without_reasoning(self.reasoning.separated(turn))
        answer = words_of(bare).strip()
        if not answer or self._drops_text(bare):
            return answer + self.written(bare | {"content": ""}, kwargs)
        # A marker keeps the template from reading tags in the answer.
        return self.written(bare | {"content": ANSWER}, kwargs).replace(ANSWER, answer, 1)

    def _drops_text(self, turn: Message) -> bool:
        calls = self.renderer.calls
        return bool(turn.get("tool_calls") and calls.writes and not calls.with_text and words_of(turn))

    def _is_closed_by(self, prompt: str, kwargs: Kwargs) -> bool:
        """Whether the prompt has thinking off. gpt-oss's mark is not taken for that: every reply follows one."""
        close = self.reasoning.close.strip()
        header, _ = self._generation_prompt(kwargs)
        return prompt.rstrip().endswith(close) and not header.endswith(close)

    def _generation_prompt(self, kwargs: Kwargs) -> tuple[str, str]:
        """What follows a question, in two parts: the header, and what the template has begun of the reply."""
        return self._cached_generation_prompt(json.dumps(kwargs, default=str))

    def _learn_generation_prompt(self, kwargs_json: str) -> tuple[str, str]:
        template, kwargs = self.renderer.template, json.loads(kwargs_json)
        header = reply_header(template, kwargs)
        return header, template.after_question([], kwargs).removeprefix(header)
