"""What a chat template puts between two turns of the model. Earlier turns are never rendered again."""

import os.path

from lightrft_like.data.encoding import Encoder
from lightrft_like.data.tool_calls import probe_turns
from lightrft_like.data.types import Message


def between(encoder: Encoder, observations: list[Message], last: int) -> str:
    """The text from the model's `last` token up to where it speaks again.

    It is taken from a made-up conversation, and only from after the reply's last words. So it does not matter if the
    template rewrites a reply's reasoning once a later turn follows.
    """
    if observations[0]["role"] == "tool":
        turns, mark = probe_turns(encoder, observations[0]["name"]), "value_b"
    else:
        turns, mark = [encoder.message("user", "a"), encoder.message("assistant", "\0")], "\0"
    alone, followed = (encoder.apply_template(own).partition(mark)[2] for own in (turns, turns + observations))
    closing = os.path.commonprefix([alone, followed])  # noqa: RUF071 - not paths
    ends = [(closing.rindex(marker), marker) for marker in encoder.end_markers if marker in closing]
    ended = last in encoder.pretrained.eos_ids
    if ends:
        place, marker = max(ends)
        return followed[place + len(marker) * ended :]
    # In some templates the next role's token is the end marker. Nothing closes the reply then.
    rest = followed[len(alone.rstrip()) if followed.startswith(alone.rstrip()) else closing.rfind(">") + 1 :]
    return rest.removeprefix(encoder.tokenizer.decode([last])) if ended else rest
