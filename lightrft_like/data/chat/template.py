"""A model's Jinja chat template: applying it, and probing it with made-up messages."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from lightrft_like.data.layouts.messages import text_of
from lightrft_like.data.types import Message, RowError
from lightrft_like.errors import first_line

Kwargs = Mapping[str, Any]
Tools = Sequence[dict[str, Any]] | None

# Probes hold these markers in place of their texts. No template changes them, and no real text holds them.
QUESTION, ANSWER, REASONING = "zq_question_qz", "zq_answer_qz", "zq_reasoning_qz"
# These steer `apply_chat_template` itself, so they are not the user's to set.
_RESERVED = {"messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template", "tokenize"}


def words_of(message: Message) -> str:
    return text_of(message["content"])


def parts_of(message: Message) -> list[dict[str, Any]]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Template:
    def __init__(self, processor: Any, multimodal: bool) -> None:
        self._tokenizer = getattr(processor, "tokenizer", processor)
        self._owner = processor if processor.chat_template else self._tokenizer
        stored = self._owner.chat_template or ""
        self.source: str = "\n".join(stored.values()) if isinstance(stored, dict) else stored
        self.variables = _variables(self.source) - _RESERVED
        self.takes_parts = multimodal  # a content is a list of typed parts, and not a string
        if self.source and QUESTION not in self.probe([]):
            self.takes_parts = True

    def apply(self, messages: Sequence[Message], generation_prompt: bool, tools: Tools, kwargs: Kwargs) -> str:
        options = {name: value for name, value in kwargs.items() if name in self.variables}
        if self._owner is not self._tokenizer:
            # Unused without tokenising, but SmolVLM's processor warns on every call that lacks it (transformers 5.17).
            options["processor_kwargs"] = {"padding": False}
        try:
            return self._owner.apply_chat_template(
                [self._with_content(message) for message in messages],
                add_generation_prompt=generation_prompt,
                tokenize=False,
                tools=tools or None,
                **options,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RowError(f"the model's chat template refuses it: {first_line(error)}") from error

    def probe(self, turns: Sequence[Message], kwargs: Kwargs | None = None) -> str:
        """A made-up question followed by `turns`, or nothing if the template refuses that."""
        messages = [{"role": "user", "content": QUESTION}, *turns]
        try:
            return self.apply(messages, messages[-1]["role"] != "assistant", None, kwargs or {})
        except RowError:
            return ""

    def after_question(self, turns: Sequence[Message], kwargs: Kwargs | None = None) -> str:
        return self.probe(turns, kwargs).partition(QUESTION)[2]

    def _with_content(self, message: Message) -> Message:
        return message | {"content": parts_of(message) if self.takes_parts else words_of(message)}


def _variables(source: str) -> set[str]:
    """The names that the template uses, other than as attributes."""
    try:
        tokens = [(kind, value) for _, kind, value in jinja2.Environment().lex(source) if kind != "whitespace"]
    except jinja2.TemplateError:
        return set()  # applying the template reports what is wrong with it
    return {value for (_, before), (kind, value) in itertools.pairwise(tokens) if kind == "name" and before != "."}


def with_defaults(template: str | dict[str, str], kwargs: Kwargs) -> str | dict[str, str]:
    """The template with `kwargs` as its own defaults, so that they also hold under transformers and vLLM."""
    if isinstance(template, dict):
        return {name: str(with_defaults(source, kwargs)) for name, source in template.items()}
    settings = [
        f"{{% if {name} is undefined %}}{{% set {name} = {value!r} %}}{{% endif %}}" for name, value in kwargs.items()
    ]
    # Jinja drops a line break after a block, and the template may begin with one. The empty expression keeps it.
    return "".join([*settings, "{{ '' }}", template])
