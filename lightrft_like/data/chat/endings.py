"""Where a turn of the model ends: the token that it must learn to write, and at which sampling stops."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from lightrft_like.data.chat.template import ANSWER, Template
from lightrft_like.data.chat.tool_calls import LAST_VALUE, CallFormat


@dataclass(frozen=True)
class Ending:
    token: str  # the last one of the turn
    trailing: str  # what the template writes after that token, or in its place
    written: bool  # whether the template itself writes the token

    @property
    def after_token(self) -> str:
        return self.trailing if self.written else ""

    def finish(self, turn: str) -> str:
        """From the template's text of a last turn to what the model writes."""
        return turn.removesuffix(self.trailing) + ("" if self.written else self.token)


@dataclass(frozen=True)
class Endings:
    reply: Ending
    call: Ending  # of a turn with tool calls
    closers: frozenset[str]  # the tokens with which the template closes a reply, as the last turn or an earlier one


def learn_endings(
    template: Template, calls: CallFormat, special: re.Pattern[str], declared: Collection[str], eos: str, inner: str
) -> Endings:
    """`declared` are the stop tokens of the model's own files. Tokens in `inner` also occur within a turn."""
    reply = {"role": "assistant", "content": ANSWER}
    tail = template.probe([reply]).partition(ANSWER)[2]
    followed = template.probe([reply, {"role": "user", "content": "."}]).partition(ANSWER)[2]
    candidates = [match for match in special.finditer(tail) if match[0] in declared or match[0] not in inner]
    if candidates:
        end = _first_declared_in_a_row(candidates, declared)
        ending = Ending(end[0], tail[end.end() :], written=True)
        earlier = special.match(followed, end.start())
        closers = frozenset({end[0], earlier[0] if earlier else end[0]})
    else:
        ending = Ending(_next_role(special, tail, followed) or eos, tail, written=False)
        closers = frozenset()
    return Endings(ending, _call_ending(template, calls, special, {*declared, *closers}, ending), closers)


def _first_declared_in_a_row(matches: list[re.Match[str]], declared: Collection[str]) -> re.Match[str]:
    """The first token, unless a declared one follows it directly, as Cohere's end of turn follows its end of text."""
    position = matches[0].start()
    for match in matches:
        if match.start() != position:
            break
        if match[0] in declared:
            return match
        position = match.end()
    return matches[0]


def _next_role(special: re.Pattern[str], tail: str, followed: str) -> str | None:
    """GLM closes no turn. Its model stops by writing the token of the role that speaks next."""
    match = None if tail.strip() else special.match(followed.lstrip())
    return match[0] if match else None


def _call_ending(
    template: Template, calls: CallFormat, special: re.Pattern[str], stops: Collection[str], reply: Ending
) -> Ending:
    if not calls.writes:
        return reply
    turn = calls.for_template(calls.probe_turn())
    tail = template.probe([turn]).partition(LAST_VALUE)[2]
    matches = list(special.finditer(tail))
    if end := next((match for match in matches if match[0] in stops), None):
        return Ending(end[0], tail[end.end() :], written=True)
    if not reply.written:
        followed = template.probe([turn, calls.probe_result()]).partition(LAST_VALUE)[2].removeprefix(tail)
        return Ending(_next_role(special, reply.trailing, followed) or reply.token, reply.trailing, written=False)
    # A token of its own ends a call (gpt-oss, Gemma 4), unless it would also stand between two calls.
    if matches and tail.endswith(matches[-1][0]) and matches[-1][0] not in calls.between_calls:
        return Ending(matches[-1][0], "", written=True)
    return Ending(reply.token, "", written=False)
