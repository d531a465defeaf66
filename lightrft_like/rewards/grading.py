"""The `accuracy` reward, which grades each row by its kind, and the vote among a question's answers."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, Literal

from lightrft_like.answers import conclusion, final_answer, marked_answer, references_of, text_of
from lightrft_like.rewards import maths, rules

Kind = Literal["choice", "math", "text"]
_FORMULA = re.compile(r"[\d\\^=+]|^-?[a-z](\s*[-/*]\s*[a-z])+$|^-[a-z]$")


def kind_of(reference: Any, choices: Sequence[Any] | None) -> Kind:
    texts = references_of(reference)
    if choices or (texts and all(re.fullmatch(r"\(?[A-J]\)?", text) for text in texts)):
        return "choice"
    return "math" if any(_FORMULA.search(text) for text in texts) else "text"


def accuracy(
    completions: Sequence[Any],
    answer: Sequence[Any],
    choices: Sequence[Any] | None = None,
    log_metric: Callable[[str, float], None] | None = None,
    **_: Any,
) -> list[float | None]:
    """`choice` for a row with options or a letter, `math` for a number or a formula, and else `exact_match`."""
    options = choices or [None] * len(answer)
    kinds = [kind_of(*row) for row in zip(answer, options, strict=True)]
    graders: dict[Kind, Callable[..., Any]] = {"choice": rules.choice, "math": maths.math, "text": rules.exact_match}
    scores: dict[int, float | None] = {}
    for kind in set(kinds):
        rows = [index for index, own in enumerate(kinds) if own == kind]
        texts, references, own = ([column[index] for index in rows] for column in (completions, answer, options))
        scores |= zip(rows, graders[kind](texts, references, choices=own, log_metric=log_metric), strict=True)
    return [scores[index] for index in range(len(kinds))]


def answer_in(completion: Any, kind: Kind, choices: Sequence[Any] | None) -> str | None:
    """What a response commits to, as the reward of that kind reads it."""
    text = conclusion(text_of(completion))
    if kind == "choice":
        picked = rules.picked_option(final_answer(text), [rules.normal(str(option)) for option in choices or ()])
        return chr(ord("A") + picked) if isinstance(picked, int) else None
    if kind == "text":
        return rules.normal(final_answer(text)) or None
    found = maths.final_value(text)
    prose = marked_answer(text) is None and re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}(\s+[a-zA-Z]|[.!?]?$)", found)
    return None if prose else found or None


def majority(answers: Sequence[str | None], right: Sequence[bool], kind: Kind) -> float:
    """Whether the most frequent answer is right; of several, the share that are. No answer is no vote."""
    votes = Counter((answer, correct) for answer, correct in zip(answers, right, strict=True) if answer is not None)
    if len(verdicts := {correct for _, correct in votes}) < 2:
        return float(verdicts == {True})
    blocs: dict[str, list[bool]] = {}
    for (answer, correct), count in votes.most_common():
        # Equal values got the same verdict, so only those need the slow comparison.
        rivals = (own for own, members in blocs.items() if kind == "math" and members[0] == correct)
        leader = answer if answer in blocs else next((own for own in rivals if maths.equal(own, answer)), answer)
        blocs.setdefault(leader, []).extend([correct] * count)
    most = max(map(len, blocs.values()))
    return fmean(fmean(members) for members in blocs.values() if len(members) == most)
