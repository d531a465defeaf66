"""Checking that a row can be rendered and that its text fits the model, mostly without tokenising it."""

from lightrft_like.data.chat.reasoning import CLOSE, OPEN
from lightrft_like.data.dataset import Dataset
from lightrft_like.data.types import Example, RowError

_CHARACTERS_PER_TOKEN = 8  # more than most text has


def text_tokens_of(dataset: Dataset, example: Example, overheads: dict[tuple[object, ...], int]) -> int:
    """An upper bound. A token is at least a byte, so most rows are seen to fit without being tokenised.

    Most need not be rendered either: a template adds no more to plain turns than the whole of an earlier row with the
    same roles, which `overheads` holds. Whatever this misses is found when the row is loaded.
    """
    shape = _plain_shape(dataset, example)
    if shape in overheads:
        bound = overheads[shape] + sum(_bytes(message["content"]) for message in example.messages)
        if bound <= (dataset.limit or bound):
            return bound
    texts = dataset.texts(example)
    bound = max(map(_bytes, texts)) + 2
    if shape:
        overheads[shape] = min(bound, overheads.get(shape, bound))
    if dataset.limit is None or bound <= dataset.limit:
        return bound
    return max(_counted(dataset, text, dataset.limit) for text in texts)


def _plain_shape(dataset: Dataset, example: Example) -> tuple[object, ...]:
    """Equal for rows that the template treats alike. It is empty if the row has more than roles and plain text."""
    if dataset.layouts.kinds or example.tools or example.template_kwargs:
        return ()
    turns = []
    for message in example.messages:
        text = message["content"]
        if message.keys() - {"role", "content", "weight"}:
            return ()
        if message["role"] == "assistant" and (OPEN in text or CLOSE in text):
            return ()
        turns.append((message["role"], message.get("weight"), bool(text)))
    return (dataset.encoder.is_chat(example), example.prefilled, *turns)


def _counted(dataset: Dataset, text: str, limit: int) -> int:
    """A text far above the limit is refused by its beginning, since tokenising takes some 150 bytes a character."""
    size = _CHARACTERS_PER_TOKEN * limit
    while 2 * size < len(text):
        if len(dataset.encoder.tokenize(text[:size])) > 2 * limit:
            raise dataset.too_long(f"over {2 * limit}")
        size *= 2
    tokens = len(dataset.encoder.tokenize(text))
    dataset.check_length(tokens, with_media=False)
    return tokens


def _bytes(text: str) -> int:
    try:
        return len(text.encode())
    except UnicodeEncodeError:
        raise RowError("its text is not valid Unicode: it holds half of a surrogate pair") from None
