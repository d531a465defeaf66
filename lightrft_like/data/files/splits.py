"""Telling training data from held-out data, by the names of splits and files and by a `split` column."""

import logging
import re
from collections.abc import Collection, Mapping

from lightrft_like.errors import UserError

log = logging.getLogger(__name__)
ALL = "all"  # as in `datasets`, this asks for every split
TRAINING = ("train", "training")
# In the order in which data.eval prefers them.
HELD_OUT = (
    "validation", "valid", "val", "dev", "development", "eval", "evaluation", "test", "testing", "testmini",
    "holdout", "heldout",
)  # fmt: skip
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(TRAINING + HELD_OUT)}|h[eo]ld[-_ ]out)(?:set|data|split)?(?![a-z])")


def words_of(name: str) -> str:
    """In lower case, with the words of 'MathTest' apart. 'HumanEval' and 'WebDev' stay whole."""
    return re.sub(r"(?<=[a-z])(?=Train|Test)", "_", name).lower()


def split_words(name: str) -> list[str]:
    """The words of a name that tell a split: ['eval', 'train'] for 'eval_tasks/TrainSet-01.csv'."""
    return [re.sub(r"[-_ ]", "", word) for word in _SPLIT_WORD.findall(words_of(name))]


def choose_split(available: Collection[str], role: str, wanted: str | None, name: str) -> str:
    usual = HELD_OUT if role == "eval" else TRAINING
    for split in [wanted] if wanted else usual:
        if split in available:
            return split
    raise UserError(f"data.{role}: '{name}' has the splits {sorted(available)}; name one as {{path: ..., split: ...}}")


def choose_values(counts: Mapping[str, int], role: str, wanted: str | None, name: str) -> set[str]:
    """Which values of a source's `split` column the role takes.

    `counts` has the number of rows for each value, and for "" those without one. `wanted` is the source's `split`.
    """
    named = {value for value in counts if split_words(value)}
    training = {value for value in named if set(split_words(value)) <= set(TRAINING)}
    held_out = named - training
    unknown = counts.keys() - named - {""}
    if wanted == ALL or not named:
        return set(counts)
    if training and held_out:
        chosen = held_out if role == "eval" else training
    elif wanted or (role == "eval" and not (training and unknown)):
        return set(counts)
    elif role != "eval" and training:
        chosen = training if unknown else set(counts)
    elif role != "eval" and "" in counts and not unknown:
        chosen = {""}  # only the held-out rows are marked
    else:
        missing = "held-out" if role == "eval" else "training"
        raise UserError(
            f"data.{role}: the split column of '{name}' marks no {missing} rows; it has {_listed(counts, counts)}. "
            f"Name the split to use, or '{ALL}', as {{path: ..., split: ...}}; or remove the column."
        )
    if left_out := counts.keys() - chosen:
        level = logging.INFO if left_out <= named else logging.WARNING
        taken, rest = _listed(chosen, counts), _listed(left_out, counts)
        log.log(level, "data.%s: by the split column of '%s', taking %s and leaving out %s.", role, name, taken, rest)
    return chosen


def _listed(values: Collection[str], counts: Mapping[str, int]) -> str:
    return ", ".join(f"{value!r:.40} ({counts[value]} rows)" for value in sorted(values)[:8])
