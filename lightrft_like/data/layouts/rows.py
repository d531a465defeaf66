"""Row -> Example. Whatever a row holds for the model reaches it, or the row is refused."""

import random
import re
import string
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lightrft_like.config import DataConfig
from lightrft_like.data.layouts.cells import ArrowRow, is_blank, parsed
from lightrft_like.data.layouts.clashes import all_text, check_columns, contains, repeats
from lightrft_like.data.layouts.columns import DIALOGUES, Cells, Columns
from lightrft_like.data.layouts.function_calling import link_calls, tools_of
from lightrft_like.data.layouts.messages import (
    check_weights,
    holds_messages,
    is_message,
    messages_of,
    text_of,
    transcript_of,
)
from lightrft_like.data.media.markers import place_media
from lightrft_like.data.types import Example, Media, MediaKind, Message, Row, RowError

_MEDIA_ROLES: dict[str, MediaKind] = {"images": "image", "videos": "video", "audios": "audio"}
_SWITCHES = ("on", "off", "true", "false", "yes", "no", "low", "medium", "high")  # a `reasoning` column may be a flag
_LABEL = re.compile(r"[A-Za-z]+([ _-][A-Za-z]+){0,2}")  # or a category, such as "multi-hop"


@dataclass(frozen=True)
class Layouts:
    config: DataConfig
    supervised: bool
    kinds: Collection[MediaKind]  # what the model takes; to a text model, "<video>" is just text
    seed: int = 0  # of the order of options that come without one
    has_template: bool = True  # without a chat template, a "Human: ... Assistant:" transcript stays text
    finished: bool = False  # the prompt has been answered as it stands, so no other column competes with it

    @cached_property
    def columns(self) -> Columns:
        unused = dict.fromkeys(("history", "tools", "chat_template_kwargs")) if self.finished else {}
        if self.config.reading_rules == 1:  # these columns were not read
            unused |= dict.fromkeys(("reasoning", "chat_template_kwargs"))
        return Columns({**unused, **self.config.columns})

    @property
    def prompt_columns(self) -> tuple[str, ...]:
        return self.columns.names["prompt"]

    @property
    def answer_columns(self) -> tuple[str, ...]:
        return self.columns.names["answer"]

    @property
    def splits_transcripts(self) -> bool:
        return self.has_template and self.config.chat_template and not self.finished

    @property
    def refuses_clashes(self) -> bool:
        """Release 0.1.0 took the first column of each role, and a run that it began could not be told otherwise."""
        return not self.finished and self.config.reading_rules > 1

    def example(self, row: Row, base: Path, shared: tuple[str, str | list[Message]] | None = None) -> Example:
        """For a pair of whole conversations, `shared` is the column of the first, and the opening that both have."""
        cells = self.columns.find(row, self.supervised)
        name = self._prompt_kind(cells, shared)
        choices = self._choices(cells)
        prompt = _prompt(cells, name, choices)
        if isinstance(prompt, str) and name not in ("prompt", "text") and (turns := self._transcript(prompt)):
            prompt = turns if turns[-1]["content"] else prompt  # one with its last reply is a dialogue like any other
        messages, plain = self._messages(prompt, name)
        completion = cells.values.get("completion")
        if self.supervised:
            if isinstance(prompt, str) and not plain and isinstance(completion, str):
                cells.values["completion"] = completion.strip()  # the space after a transcript's "Assistant:"
            messages = _with_reasoning(_with_target(messages, name, cells), cells, self.columns.mapped)
            check_weights(messages)
        elif name != "prompt" and not isinstance(prompt, str) and len(prompt) > 1 and prompt[-1]["role"] == "assistant":
            prompt, completion = messages[:-1], text_of(messages[-1]["content"])  # a finished dialogue
            messages = list(prompt)
        messages = self._with_system(messages, cells)
        if self.refuses_clashes:
            check_columns(cells, messages, self.columns.mapped, self.supervised)
        messages, media = self._place_media(messages, cells, base)
        return Example(
            messages,
            media,
            prompt,
            _reward_columns(cells, cells.values.get("answer", completion), choices),
            plain=plain,
            tools=tools_of(cells.values.get("tools")),
            prefilled=not self.supervised and messages[-1]["role"] == "assistant",
            origins=cells.names,
            template_kwargs=_template_kwargs(cells.values.get("chat_template_kwargs")),
        )

    def _prompt_kind(self, cells: Cells, shared: tuple[str, str | list[Message]] | None) -> str:
        """The column name whose rules the prompt follows: `prompt`, `text`, `instruction` and so on."""
        if shared is not None:
            column, opening = shared
            turns = [{"role": "user", "content": opening}] if isinstance(opening, str) else opening
            if "prompt" not in self.columns.mapped or "prompt" not in cells.names:
                cells.fill("prompt", column, opening)
                if "context" in cells.names and "context" not in self.columns.mapped:
                    cells.clear("context")
                return "prompt"
            if repeats(cells.values["prompt"], turns):
                cells.values["prompt"] = opening
                return "prompt"
        if "prompt" in cells.names:
            return "text" if "text" in cells.names else cells.names["prompt"]
        if empty := [name for name in self.prompt_columns if name in cells.header.spellings]:
            raise RowError(f"the column '{empty[0]}' is empty")
        raise RowError(f"no prompt among the columns {list(cells.row)}; fill it in, or set data.columns.prompt")

    def _choices(self, cells: Cells) -> list[str] | None:
        """GPQA has a column for each option. They are shuffled, and the answer becomes the right one's label."""
        if "choices" in cells.values and (choices := _listed_choices(cells.values["choices"])):
            return choices
        if not cells.header.distractors:
            return None
        wrong = [str(text).strip() for name in cells.header.distractors if not is_blank(text := cells.cell(name))]
        if not wrong:
            return None
        if "answer" not in cells.values:
            raise RowError("it has incorrect answers and no correct one")
        options = [str(cells.values["answer"]).strip(), *wrong]
        choices, cells.values["answer"] = shuffled(options, 0, self.seed, cells.values["prompt"])
        return choices

    def _messages(self, prompt: str | list[Message], name: str) -> tuple[list[Message], bool]:
        """The flag says whether they are one bare string."""
        if not isinstance(prompt, str):
            return list(prompt), False
        if name != "text" and (turns := self._transcript(prompt)) and turns[-1] == {"role": "assistant", "content": ""}:
            return turns[:-1], False
        return [{"role": "user", "content": prompt}], True

    def _transcript(self, text: str) -> list[Message] | None:
        return transcript_of(text) if self.splits_transcripts else None

    def _with_system(self, messages: list[Message], cells: Cells) -> list[Message]:
        setting, cell = self.config.system_prompt, cells.values.get("system")
        if isinstance(cell, list | dict):
            raise RowError("the system prompt must be text; data.columns {system: null} ignores its column")
        if messages[0]["role"] in ("system", "developer"):
            if cell and self.refuses_clashes and not contains(all_text(messages), str(cell)):
                raise RowError(
                    f"it has a {messages[0]['role']} message, and other text in the column '{cells.names['system']}'; "
                    "keep one, or ignore the column with data.columns {system: null}"
                )
            return messages
        if cell and setting and cell != setting and self.refuses_clashes and "system" not in self.columns.mapped:
            column = cells.names["system"]
            raise RowError(
                f"data.system_prompt and the column '{column}' ({cell!r:.40}) could each be the system prompt; "
                f"data.columns {{system: null}} takes the setting, and {{system: {column}}} takes the column"
            )
        system = setting if cell is None else cell
        return [{"role": "system", "content": str(system)}, *messages] if system else messages

    def _place_media(self, messages: list[Message], cells: Cells, base: Path) -> tuple[list[Message], list[Media]]:
        listed = {_MEDIA_ROLES[role]: parsed(value) for role, value in cells.values.items() if role in _MEDIA_ROLES}
        spellings = cells.header.spellings
        if "objects" in spellings and cells.cell("objects.ref") is not None and "<bbox>" in all_text(messages):
            raise RowError("ms-swift's <bbox> is not filled in from 'objects'; write the boxes into the text")
        # MATH-Vision joins a problem's figures in one file, and keeps a marker for each.
        one_image = "image" in listed and not isinstance(listed["image"], list)
        collage = one_image and {"options", "subject", "level"} <= spellings.keys()
        rate = cells.cell("sampling_rate") if "sampling_rate" in spellings else None
        return place_media(messages, listed, self.kinds, base, None if is_blank(rate) else rate, collage)


def _reward_columns(cells: Cells, answer: Any, choices: list[str] | None) -> Row:
    """The row's columns, under their own names and in lower case. pandas' NaN becomes None."""
    row = {key: None if isinstance(value, float) and is_blank(value) else value for key, value in cells.row.items()}
    columns = {name: row[key] for name, key in cells.header.lowered.items()} | row
    for role, value in (("answer", answer), ("choices", choices)):
        if value is not None or role in columns:
            columns[role] = value
    columns.pop("prompt", None)
    if choices and _is_class_label(cells):
        columns.setdefault("answer_is", "index")  # even if the number is also the text of an option
    return columns


def _is_class_label(cells: Cells) -> bool:
    column = cells.header.spellings.get(cells.names.get("answer", ""), "")
    return isinstance(cells.row, ArrowRow) and hasattr(cells.row.features.get(column), "int2str")


def _template_kwargs(value: Any) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(kwargs := parsed(value), dict):
        raise RowError(f"chat_template_kwargs must be a JSON object, not {value!r:.60}")
    return {name: option for name, option in kwargs.items() if option is not None}


def _listed_choices(value: Any) -> list[str]:
    value = parsed(value)
    if isinstance(value, dict):
        value = parsed(value["text"]) if "text" in value else [v for _, v in sorted(value.items()) if v is not None]
    if value is not None and not isinstance(value, list | tuple):
        raise RowError(f"the choices must be a list, not {value!r:.60}; data.columns {{choices: null}} ignores them")
    return [str(option) for option in value or ()]


def shuffled(options: list[str], right: int, seed: int, question: Any) -> tuple[list[str], str]:
    """The options, and the right one's label. A question keeps its order wherever it stands in whichever file."""
    order = random.Random(ascii((seed, question))).sample(range(len(options)), len(options))
    return [options[index] for index in order], f"({_letters(options)[order.index(right)]})"


def lettered(options: list[str]) -> str:
    return "".join(f"\n({letter}) {text}" for letter, text in zip(_letters(options), options, strict=True))


def _letters(options: list[str]) -> str:
    if len(options) > len(string.ascii_uppercase):
        raise RowError(f"it has {len(options)} choices, more than there are letters; list them in the prompt")
    return string.ascii_uppercase[: len(options)]


def _prompt(cells: Cells, name: str, choices: list[str] | None) -> str | list[Message]:
    """The prompt's column, with the context, the choices and the history that belong to it."""
    value, context = cells.values["prompt"], cells.values.get("context")
    if context is not None and not isinstance(context, str | int | float):
        raise RowError("the context must be text; data.columns {context: null} ignores it")
    prompt: str | list[Message]
    if not isinstance(value, str) or holds_messages(value) or (name in DIALOGUES and value.lstrip().startswith("[")):
        value = parsed(value)
        if not (isinstance(value, list | tuple) and value and (prompt := link_calls(messages_of(value)))):
            raise RowError(f"the column '{name}' must hold text or a list of messages, not {value!r:.60}")
        if context is not None and not contains(all_text(prompt), str(context)):
            raise RowError(
                f"the column '{cells.names['context']}' cannot be joined to a list of messages; "
                "put its text in a message, or ignore it with data.columns {context: null}"
            )
    else:
        prompt = value
        if context is not None:
            prompt = f"{prompt}\n{context}" if name == "instruction" else f"{context}\n\n{prompt}"
        if choices and name != "prompt":
            prompt += lettered(choices)
    return _with_history(prompt, cells) if "history" in cells.values else prompt


def _with_history(prompt: str | list[Message], cells: Cells) -> str | list[Message]:
    history = parsed(cells.values["history"])
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if holds_messages(history) and not isinstance(history, str):
        earlier = messages_of(history)
    elif isinstance(history, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        roles = ("user", "assistant")
        pairs = (zip(roles, pair, strict=True) for pair in history)
        earlier = messages_of([{"role": role, "content": text} for pair in pairs for role, text in pair])
    elif isinstance(history, str) and contains(all_text(turns), history):
        return prompt
    else:
        raise RowError(
            f"'{cells.names['history']}' must be a list of [question, answer] pairs or of messages; "
            "data.columns {history: null} ignores it"
        )
    finished_prompt = cells.names["prompt"] in ("prompt", *DIALOGUES) or not isinstance(prompt, str)
    if not earlier or (finished_prompt and all(contains(all_text(turns), text_of(m["content"])) for m in earlier)):
        return prompt
    start = 1 if turns[0]["role"] in ("system", "developer") else 0
    return link_calls(turns[:start] + earlier + turns[start:])


def _with_target(messages: list[Message], name: str, cells: Cells) -> list[Message]:
    """A supervised row: its prompt, and then what is to be trained."""
    completion = cells.values.get("completion")
    target = cells.values.get("answer") if completion is None else completion
    if name == "text" and target is None and len(messages) == 1:
        return [{"role": "assistant", "content": messages[0]["content"]}]  # a document: all of it is trained
    if completion is not None or target is None:
        _check_desirable(cells)
    if target is not None and (name == "prompt" or messages[-1]["role"] != "assistant"):
        # In a prompt-completion row, assistant turns of the prompt are examples, not targets.
        context = [{**message, "weight": 0} for message in messages] if name == "prompt" else messages
        return link_calls(context + _target_turns(target))
    replies = [message for message in messages if message["role"] == "assistant"]
    if completion is not None and not contains(all_text(replies), all_text(_target_turns(completion))):
        raise RowError(
            f"'{name}' ends in an assistant turn, and the column '{cells.names['completion']}' holds another reply; "
            "keep one, or ignore the column with data.columns {completion: null}"
        )
    # What follows the last assistant turn changes no trained token.
    while messages and messages[-1]["role"] != "assistant":
        messages = messages[:-1]
    if not messages:
        raise RowError("nothing to train on: expected a completion, an assistant turn or a 'text' column")
    return messages


def _check_desirable(cells: Cells) -> None:
    for name in ("label", "kto_tag"):
        if name in cells.header.spellings and str(cells.cell(name)).strip().lower() == "false":
            raise RowError(
                f"its '{name}' is false, which marks a bad reply in KTO's layout, and it would be trained as a good "
                "one; leave such rows out with data.drop_invalid, or rename the column"
            )


def _target_turns(target: Any) -> list[Message]:
    if isinstance(target, str) and not holds_messages(target):
        return [{"role": "assistant", "content": target}]
    target = parsed(target)
    if isinstance(target, dict) and is_message(target):
        return messages_of([target])
    if isinstance(target, list | tuple) and holds_messages(target):
        return messages_of(target)
    if isinstance(target, list | dict) or holds_messages(target):
        raise RowError(f"the completion must be text or messages, not {target!r:.60}")
    return [{"role": "assistant", "content": str(target)}]


def _with_reasoning(messages: list[Message], cells: Cells, mapped: Collection[str]) -> list[Message]:
    """A column of reasoning belongs to the one turn that is trained."""
    if (reasoning := cells.values.get("reasoning")) is None:
        return messages
    if isinstance(reasoning, int | float) or str(reasoning).strip().lower() in _SWITCHES:
        cells.clear("reasoning")
        return messages
    if isinstance(reasoning, str) and contains(all_text(messages), reasoning):
        return messages
    if isinstance(reasoning, str) and _LABEL.fullmatch(reasoning.strip()) and "reasoning" not in mapped:
        raise RowError(
            f"the column '{cells.names['reasoning']}' holds {reasoning!r}, which may be a label or the reply's "
            "reasoning; name the column as data.columns.reasoning to train it, or set that to null"
        )
    trained = [turn for turn in messages if turn["role"] == "assistant" and turn.get("weight") != 0]
    last = messages[-1]
    has_own = "reasoning_content" in last or "</think>" in text_of(last["content"])
    in_dialogue = cells.names["prompt"] in DIALOGUES and "completion" not in cells.names and len(trained) > 1
    if not isinstance(reasoning, str) or has_own or in_dialogue or len(messages) == 1 or last["role"] != "assistant":
        raise RowError(
            f"the column '{cells.names['reasoning']}' must be the text of one reply's reasoning, and that reply must "
            "have none of its own; data.columns {reasoning: null} ignores it"
        )
    return [*messages[:-1], last | {"reasoning_content": reasoning}]
