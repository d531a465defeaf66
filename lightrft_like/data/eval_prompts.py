"""Wording a benchmark's question so that it can be answered, and the answer be found."""

import re
from dataclasses import replace

from lightrft_like.data.encoding.encoder import Encoder
from lightrft_like.data.layouts.messages import text_of
from lightrft_like.data.types import Example, RowError

_NAMES_A_FORMAT = re.compile(r"boxed|####|<answer>", re.IGNORECASE)


def takes_instruction(encoder: Encoder, example: Example) -> bool:
    """Whether `eval` may add how to answer: not if the prompt says that itself, or is text to be continued."""
    if not encoder.is_chat(example) or example.prefilled or example.messages[0]["role"] in ("system", "developer"):
        return False
    return not _NAMES_A_FORMAT.search(text_of(example.messages[-1]["content"]))


def hides_choices(example: Example) -> bool:
    """Whether there are options, and the prompt gives them no letters."""
    if not example.columns.get("choices") or example.media:  # a picture may show the options
        return False
    text = _whole_text(example)
    return not all(re.search(rf"(?<![\w']){letter}[).:\]]", text, re.IGNORECASE) for letter in "AB")


def _whole_text(example: Example) -> str:
    return "\n".join(text_of(message["content"]) for message in example.messages)


def check_choices(example: Example) -> None:
    """An answer such as "B" means nothing to a model that sees no options."""
    answer = example.columns.get("answer")
    if answer is None or not hides_choices(example):
        return
    choices = example.columns["choices"]
    text = _whole_text(example)
    if str(answer).strip() not in choices and not all(choice in text for choice in choices):
        raise RowError(
            "its answer names one of the choices, which the prompt does not show; list them there, "
            "or call the prompt's column 'question' to have them added"
        )


def appended(encoder: Encoder, example: Example, text: str) -> Example:
    *earlier, last = example.messages
    if last["role"] != "user" or encoder.is_rendered(example):
        raise RowError("its prompt has already opened the model's turn, so nothing can be added to the question")
    content = last["content"] + (text if isinstance(last["content"], str) else [{"type": "text", "text": text}])
    return replace(example, messages=[*earlier, last | {"content": content}])
