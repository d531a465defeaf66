"""Row -> Example. Known layouts differ in the names of their columns, so those are a table, not classes."""

import random
import re
import string
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from lightrft_like.config import DataConfig
from lightrft_like.data.cells import is_blank, parsed
from lightrft_like.data.function_calling import link_calls, tools_of
from lightrft_like.data.messages import check_weights, holds_messages, messages_of
from lightrft_like.data.messages import text_of as text_of
from lightrft_like.data.parts import place_media
from lightrft_like.data.types import Example, MediaKind, Message, Row, RowError

_DIALOGUES = ("messages", "conversations", "conversation")
_NAMES = {
    "prompt": ("prompt", *_DIALOGUES, "instruction", "question", "problem", "question_text", "query", "input", "text"),
    "text": (),
    "context": ("context", "input"),
    "answer": ("answer", "reward_model.ground_truth", "ground_truth", "reference", "final_answer", "solution",
               "extra_info.reference", "target", "correct answer", "correct_answer"),
    "completion": ("completion", "output", "response"),
    "system": ("system", "system_prompt"),
    "choices": ("choices", "options", "multi_choice"),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "images": ("images", "decoded_image", "image", "image_path", "image_url", "image_file", "img"),
    "videos": ("videos", "video", "video_path", "video_url"),
    "audios": ("audios", "audio", "audio_path", "audio_url", "audio_id"),
}  # fmt: skip
_KINDS: dict[str, MediaKind] = {"images": "image", "videos": "video", "audios": "audio"}
_WRONG = re.compile(r"incorrect[ _]answer[ _]\d")  # GPQA's distractors


@dataclass(frozen=True)
class Layouts:
    config: DataConfig
    supervised: bool
    kinds: Collection[MediaKind]  # what the model takes; to a text model, "<video>" is just text
    seed: int = 0  # of the order of options that come without one
    has_template: bool = True  # without a chat template, a "Human: ... Assistant:" transcript stays text

    @cached_property
    def _names(self) -> dict[str, tuple[str, ...]]:
        mapped = {role: (name.strip().lower(),) if name else () for role, name in self.config.columns.items()}
        names = {**_NAMES, **{str(role): own for role, own in mapped.items()}}
        return names | {"prompt": names["text"] or names["prompt"]}

    @property
    def prompt_columns(self) -> tuple[str, ...]:
        return self._names["prompt"]

    @property
    def answer_columns(self) -> tuple[str, ...]:
        return self._names["answer"]

    @cached_property
    def _present(self) -> Callable[[tuple[str, ...]], list[tuple[str, str]]]:
        """The roles and names that rows with these columns may fill, in order. A file has few sets of columns."""
        pairs = [(role, name) for role, names in self._names.items() for name in names]
        return lru_cache(64)(lambda keys: [pair for pair in pairs if {pair[1], pair[1].partition(".")[0]} & {*keys}])

    def example(self, row: Row, base: Path) -> Example:
        row = {key: None if isinstance(value, float) and is_blank(value) else value for key, value in row.items()}
        lowered = {str(key).strip().lower(): value for key, value in row.items()}
        names, found = self._find(lowered)
        if "prompt" not in found:
            if empty := [name for name in self.prompt_columns if name in lowered]:
                raise RowError(f"the column '{empty[0]}' is empty")
            raise RowError(f"no prompt among the columns {list(row)}; fill it in, or set data.columns.prompt")
        name, choices = "text" if "text" in found else names["prompt"], _choices(found.get("choices"))
        wrong = [str(text).strip() for key, text in lowered.items() if _WRONG.fullmatch(key) and not is_blank(text)]
        if wrong and choices is None:
            if "answer" not in found:
                raise RowError("it has incorrect answers and no correct one")
            choices, found["answer"] = shuffled([str(found["answer"]).strip(), *wrong], 0, self.seed, found["prompt"])
        prompt = _prompt(name, found, choices, lowered.get("history") if name == "instruction" else None)
        plain = isinstance(prompt, str)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        completion = found.get("completion")
        if self.supervised:
            messages = _with_target(messages, name, found.get("completion", found.get("answer")))
            check_weights(messages)
        elif name != "prompt" and len(messages) > 1 and messages[-1]["role"] == "assistant":
            prompt, completion = messages[:-1], text_of(messages[-1]["content"])  # a finished dialogue
            messages = list(prompt)
        system = found.get("system", self.config.system_prompt)
        if system and messages[0]["role"] not in ("system", "developer"):
            messages.insert(0, {"role": "system", "content": str(system)})
        listed = {kind: parsed(found[role]) if role in found else None for role, kind in _KINDS.items()}
        # MATH-Vision joins a problem's figures in one file, and keeps a marker for each.
        collage = {"options", "subject", "level"} <= lowered.keys() and not isinstance(listed["image"], list)
        messages, media = place_media(
            link_calls(messages), listed, self.kinds, base, lowered.get("sampling_rate"), collage
        )
        columns = {**lowered, **row}
        for role, value in (("answer", found.get("answer", completion)), ("choices", choices)):
            if value is not None or role in columns:
                columns[role] = value
        columns.pop("prompt", None)
        prefilled = not self.supervised and messages[-1]["role"] == "assistant"
        tools, kwargs = tools_of(found.get("tools")), _template_kwargs(found.get("chat_template_kwargs"))
        return Example(messages, media, prompt, columns, plain, tools, prefilled, names, template_kwargs=kwargs)

    def _find(self, row: Row) -> tuple[dict[str, str], dict[str, Any]]:
        """For each role that the row fills: the name of its column, and the value."""
        names: dict[str, str] = {}
        for role, name in self._present(tuple(row)):
            if role not in names and not is_blank(_cell(row, name)):
                names[role] = name
        guessed = names.keys() - self.config.columns.keys()
        dialogue = next((name for name in _DIALOGUES if not is_blank(row.get(name))), None)
        if self.supervised and "prompt" in guessed and dialogue and "completion" not in names:
            names["prompt"] = dialogue  # chat sets often repeat the first turn as `prompt`
        if "context" in guessed and names.get("prompt") in ("prompt", "text", names["context"], *_DIALOGUES):
            del names["context"]  # a finished prompt already has whatever it needs
        if names.get("audios") == "audio_id" and not Path(str(row["audio_id"])).suffix:
            del names["audios"]  # MMAU keeps a path there, other sets an identifier
        return names, {role: _cell(row, name) for role, name in names.items()}


def _cell(row: Row, name: str) -> Any:
    if name in row or "." not in name:
        return row.get(name)
    value: Any = row
    for key in name.split("."):
        value = parsed(value)
        children = value.items() if isinstance(value, dict) else ()
        value = next((child for label, child in children if label.lower() == key), None)
    return value


def _template_kwargs(value: Any) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(kwargs := parsed(value), dict):
        raise RowError(f"chat_template_kwargs must be a JSON object, not {value!r:.60}")
    return {name: own for name, own in kwargs.items() if own is not None}


def _choices(value: Any) -> list[str] | None:
    value = parsed(value)
    if isinstance(value, dict):
        value = parsed(value["text"]) if "text" in value else [v for _, v in sorted(value.items()) if v is not None]
    if value is not None and not isinstance(value, list | tuple):
        raise RowError(f"the choices must be a list, not {value!r:.60}; data.columns {{choices: null}} ignores them")
    return [str(option) for option in value] if value else None


def shuffled(options: list[str], right: int, seed: int, question: Any) -> tuple[list[str], str]:
    """The options, and the right one's label. A question keeps its order wherever it stands in whichever file."""
    order = random.Random(ascii((seed, question))).sample(range(len(options)), len(options))
    return [options[index] for index in order], f"({string.ascii_uppercase[order.index(right)]})"


def lettered(options: list[str]) -> str:
    return "".join(f"\n({letter}) {text}" for letter, text in zip(string.ascii_uppercase, options, strict=False))


def _prompt(name: str, found: Row, choices: list[str] | None, history: Any) -> str | list[Message]:
    value = found["prompt"]
    if not isinstance(value, str) or holds_messages(value):
        value = parsed(value)
        if not (isinstance(value, list | tuple) and value):
            raise RowError(f"the column '{name}' must hold text or a list of messages, not {value!r:.60}")
        return messages_of(value)
    if "context" in found:
        context = found["context"]
        if not isinstance(context, str | int | float):
            raise RowError("the context must be text; data.columns {context: null} ignores it")
        value = f"{value}\n{context}" if name == "instruction" else f"{context}\n\n{value}"
    if choices and name != "prompt":
        value += lettered(choices)
    if not (history := parsed(history)):
        return value
    if not (isinstance(history, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history)):
        raise RowError("'history' must be a list of [question, answer] pairs")
    turns = [text for pair in history for text in pair] + [value]
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]


def _with_target(messages: list[Message], name: str, target: Any) -> list[Message]:
    if name == "text" and target is None:
        return [{"role": "assistant", "content": messages[0]["content"]}]  # a document: all of it is trained
    if target is not None and (name == "prompt" or messages[-1]["role"] != "assistant"):
        # In a prompt-completion row, assistant turns of the prompt are examples, not targets.
        context = [{**message, "weight": 0} for message in messages] if name == "prompt" else messages
        target = parsed(target) if not isinstance(target, str) or holds_messages(target) else target
        if isinstance(target, list) and target and isinstance(target[0], dict):
            return context + messages_of(target)
        if isinstance(target, list | dict):
            raise RowError(f"the completion must be text or messages, not {target!r:.60}")
        return [*context, {"role": "assistant", "content": str(target)}]
    while messages and messages[-1]["role"] != "assistant":
        messages = messages[:-1]
    if not messages:
        raise RowError("nothing to train on: expected a completion, an assistant turn or a 'text' column")
    return messages
