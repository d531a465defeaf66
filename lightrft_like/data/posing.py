"""Wording a benchmark's question so that it can be answered, and the answer be found."""

import re
from dataclasses import replace

from lightrft_like.data.encoding import Encoder
from lightrft_like.data.layouts import text_of
from lightrft_like.data.types import Example, RowError

_NAMES_A_FORMAT = re.compile(r"boxed|####|<answer>", re.IGNORECASE)


def takes_instruction(encoder: Encoder, example: Example) -> bool:
    """Not if it has its own, or if it is text to be continued."""
    if not encoder.is_chat(example) or example.prefilled or example.messages[0]["role"] in ("system", "developer"):
        return False
    return not _NAMES_A_FORMAT.search(text_of(example.messages[-1]["content"]))


def hides_choices(example: Example) -> bool:
    """Whether there are options, and the prompt gives them no letters."""
    text = "\n".join(text_of(message["content"]) for message in example.messages)
    lettered = all(re.search(rf"(?<![\w']){letter}[).:\]]", text, re.IGNORECASE) for letter in "AB")
    return bool(example.columns.get("choices")) and not example.media and not lettered


def appended(encoder: Encoder, example: Example, text: str) -> Example:
    *earlier, last = example.messages
    if last["role"] != "user" or (example.plain and encoder.is_rendered(str(example.prompt))):
        raise RowError("its prompt has already opened the model's turn, so nothing can be added to the question")
    content = last["content"] + (text if isinstance(last["content"], str) else [{"type": "text", "text": text}])
    return replace(example, messages=[*earlier, last | {"content": content}])
