"""Which column of a row fills which role. Known layouts differ in the names of their columns, so those are a table."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from lightrft_like.data.layouts.cells import is_blank, parsed, unpadded_cell
from lightrft_like.data.types import Row

DIALOGUES = ("messages", "conversations", "conversation")
# Per role, in order of preference.
NAMES: dict[str, tuple[str, ...]] = {
    "prompt": ("prompt", *DIALOGUES, "instruction", "question", "problem", "question_text", "query", "input", "text"),
    "text": (),
    "context": ("context", "input"),
    "history": ("history",),
    "answer": ("answer", "reward_model.ground_truth", "ground_truth", "reference", "final_answer", "solution",
               "extra_info.reference", "target", "correct answer", "correct_answer"),
    "completion": ("completion", "output", "response"),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
    "system": ("system", "system_prompt"),
    "choices": ("choices", "options", "multi_choice"),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "images": ("images", "decoded_image", "image", "image_path", "image_url", "image_file", "img"),
    "videos": ("videos", "video", "video_path", "video_url"),
    "audios": ("audios", "audio", "audio_path", "audio_url", "audio_id"),
}  # fmt: skip
# These go to the chat template, which would write out Arrow's padding.
_TEMPLATED_ROLES = {"prompt", "history", "completion", "tools", "chat_template_kwargs"}
_DISTRACTOR = re.compile(r"incorrect[ _]answer[ _]\d")  # GPQA's wrong options


@dataclass(frozen=True)
class Header:
    """What follows from the names of a row's columns alone."""

    lowered: dict[str, Any]  # from a name in lower case to the row's own
    spellings: dict[str, Any]  # the same, and also with underscores for spaces and hyphens, as in "System Prompt"
    candidates: dict[str, list[str]]  # per role, the columns that may fill it
    contested: list[str]  # the roles that more than one column may fill
    distractors: list[str]


@dataclass
class Cells:
    """A row, sorted into roles."""

    row: Row
    header: Header
    names: dict[str, str]  # per role that the row fills, its column
    values: dict[str, Any]

    def cell(self, name: str, role: str = "") -> Any:
        """The value of a column, or of a key inside one, as in `reward_model.ground_truth`."""
        spellings = self.header.spellings
        if name in spellings:
            value = self.row[spellings[name]]
            if role in _TEMPLATED_ROLES and not isinstance(value, str):
                return unpadded_cell(self.row, spellings[name])
            return value
        column, *path = name.split(".")
        if column not in spellings:
            return None
        value = self.cell(column, role)
        for key in path:
            value = parsed(value)
            children = value.items() if isinstance(value, dict) else ()
            value = next((child for label, child in children if str(label).lower() == key), None)
        return value

    def fill(self, role: str, name: str, value: Any) -> None:
        self.names[role], self.values[role] = name, value

    def clear(self, role: str) -> None:
        del self.names[role], self.values[role]

    def others(self, role: str) -> Iterator[tuple[str, Any]]:
        """The columns that hold a value and could have filled this role, but fill none."""
        for name in self.header.candidates.get(role, ()):
            if name not in self.names.values() and not is_blank(value := self.cell(name, role)):
                yield name, value


class Columns:
    def __init__(self, mapped: Mapping[Any, str | None]) -> None:
        """`mapped` is `data.columns`: the user's own name for a role's column, or None to leave the role empty."""
        named = {str(role): (name.strip().lower(),) if name else () for role, name in mapped.items()}
        taken = {name for role, names in named.items() for name in names}
        # A column that the user gave to a role, say `reasoning` as the completion, does not fill one of these as well.
        optional = ("history", "reasoning", "tools")
        free = {role: tuple(name for name in NAMES[role] if name not in taken) for role in optional}
        self.names = NAMES | free | named
        self.names["prompt"] = self.names["text"] or self.names["prompt"]
        self.mapped = set(named) | ({"prompt"} if self.names["text"] else set())
        self._header = lru_cache(64)(self._read_header)  # a file has few sets of columns

    def _read_header(self, keys: tuple[Any, ...]) -> Header:
        lowered = {str(key).strip().lower(): key for key in keys}
        spellings = {re.sub(r"[\s-]+", "_", name): key for name, key in lowered.items()} | lowered
        candidates = {}
        for role, names in self.names.items():
            if present := [name for name in names if name in spellings or name.partition(".")[0] in spellings]:
                by_column = {spellings.get(name, name): name for name in reversed(present)}  # one has two spellings
                candidates[role] = [name for name in present if name in by_column.values()]
        contested = [role for role, present in candidates.items() if len(present) > 1]
        distractors = [name for name in lowered if _DISTRACTOR.fullmatch(name)]
        return Header(lowered, spellings, candidates, contested, distractors)

    def find(self, row: Row, supervised: bool) -> Cells:
        """Each role takes the first of its columns that holds a value."""
        cells = Cells(row, self._header(tuple(row)), {}, {})
        for role, candidates in cells.header.candidates.items():
            for name in candidates:
                if not is_blank(value := cells.cell(name, role)):
                    cells.fill(role, name, value)
                    break
        names = cells.names
        if supervised and names.get("prompt") == "prompt" and "prompt" not in self.mapped and "completion" not in names:
            # Chat sets often repeat the first turn as `prompt`.
            dialogues = (other for other in cells.others("prompt") if other[0] in DIALOGUES)
            if dialogue := next(dialogues, None):
                cells.fill("prompt", *dialogue)
        guessed_context = "context" in names and "context" not in self.mapped
        if guessed_context and names.get("prompt") in ("prompt", "text", names["context"], *DIALOGUES):
            cells.clear("context")  # a finished prompt is expected to hold its context already
        if "reasoning" in names and not supervised:
            cells.clear("reasoning")
        if names.get("audios") == "audio_id" and not Path(str(cells.values["audios"])).suffix:
            cells.clear("audios")  # MMAU keeps a path there, other sets an identifier
        return cells
