"""A model's special tokens, by what they do in its chat template."""

import re
from collections.abc import Collection
from typing import Any

from lightrft_like.data.chat.endings import learn_endings
from lightrft_like.data.chat.reasoning import ReasoningFormat, reply_header
from lightrft_like.data.chat.template import QUESTION, Template
from lightrft_like.data.chat.tool_calls import CallFormat

# Tags that rewards look for stay in a response even where the tokenizer counts them as special.
_MEANINGFUL_TAG = re.compile("think|answer|reason|box|tool_call", re.IGNORECASE)


def any_of(tokens: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class SpecialTokens:
    def __init__(
        self,
        tokenizer: Any,
        declared_stop_ids: Collection[int],
        template: Template,
        calls: CallFormat,
        reasoning: ReasoningFormat,
    ) -> None:
        added = {index: token for index, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self.ids = {token.content: i for i, token in added.items() if token.special or i in declared_stop_ids}
        self.pattern = any_of(self.ids)

        declared = [token for token, index in self.ids.items() if index in declared_stop_ids]
        eos = tokenizer.eos_token or ""
        self.endings = learn_endings(template, calls, self.pattern, declared, eos, inner=reasoning.close)
        # A base model's files do not list the token with which its template ends a turn.
        template_stops = {self.endings.reply.token, self.endings.call.token} & self.ids.keys()
        self.stop_ids = frozenset({*declared_stop_ids, *(self.ids[token] for token in template_stops)})
        self.stop_tokens = tuple(token for token, index in self.ids.items() if index in self.stop_ids)
        # Stop tokens, and other special tokens that are no part of what the model says.
        self.control_ids = self.stop_ids | {
            index for index, token in added.items() if token.special and not _MEANINGFUL_TAG.search(token.content)
        }


class RoleHeaders:
    """What opens the user's turn and the model's. They tell text to which the template has been applied."""

    def __init__(self, tokenizer: Any, template: Template) -> None:
        added = [token for token in tokenizer.get_added_vocab() if token.strip()]
        before_question = template.probe([]).partition(QUESTION)[0]
        self._first_tokens = tuple(token for token in added if token in before_question)
        if self._first_tokens:
            start = max(before_question.rfind(token) for token in self._first_tokens)
        else:
            start = before_question.rstrip().rfind("\n") + 1
        self._question = before_question[start:].strip()
        self.reply = reply_header(template, {})
        self.tokens = [token for token in added if token in self._question + self.reply]  # not all are special

    def is_rendered(self, text: str) -> bool:
        """For a prompt that is a bare string."""
        if text.startswith(self._first_tokens):
            return True
        reply = self.reply.strip()
        return bool(reply) and (text.rstrip().endswith(reply) or (reply in text and self._question in text))

    def holds_turns(self, text: str) -> bool:
        """The stricter test for the text of a message: it has a question and a reply, in the template's own tokens."""
        has_token = any(token in self.reply for token in self.tokens)
        return has_token and self.reply.strip() in text and self._question in text
