"""Checking that a row's text fits the model, mostly without tokenising it."""

from lightrft_like.data.dataset import Dataset
from lightrft_like.data.types import Example, RowError


def _bytes(text: str) -> int:
    try:
        return len(text.encode())
    except UnicodeEncodeError:
        raise RowError("its text is not valid Unicode: it holds half of a surrogate pair") from None


def text_tokens_of(dataset: Dataset, example: Example, frames: dict[tuple[object, ...], int]) -> int:
    """An upper bound. A token is at least a byte, so most rows are seen to fit without being tokenised.

    Most need not be rendered either: a template adds no more to plain turns than the whole of an earlier row with the
    same roles, which `frames` holds. Whatever this misses is found when the row is loaded.
    """
    encoder, messages, shape = dataset.encoder, example.messages, None
    if not (dataset.layouts.kinds or example.tools) and all(len(message) == 2 for message in messages):
        shape = (encoder.is_chat(example), example.prefilled, *(message["role"] for message in messages))
        bound = frames.get(shape, 0) + sum(_bytes(message["content"]) for message in messages)
        if shape in frames and bound <= (dataset.limit or bound):
            return bound
    bound = _bytes(text := encoder.render(example)) + 2
    if shape:
        frames[shape] = min(bound, frames.get(shape, bound))
    if dataset.limit is None or bound <= dataset.limit:
        return bound
    tokens = len(dataset.encoder.tokenize(text)["input_ids"])
    dataset.check_length(tokens, with_media=False)
    return tokens
