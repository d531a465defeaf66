"""Example -> Prompt: the chat template, the tokenizer and the processor."""

import copy
import re
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jinja2
from torch import is_tensor

from lightrft_like.config import DataConfig, MediaConfig
from lightrft_like.data.decoding import decode_audio, decode_image, decode_video
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.types import Example, Media, MediaKind, Message, Prompt, RowError
from lightrft_like.errors import first_line

_NUMBERS_PER_PATCH = 3 * 16 * 16


class Encoder:
    def __init__(self, pretrained: Pretrained, config: DataConfig) -> None:
        self.pretrained, self.config = pretrained, config
        # Rows are encoded in a background thread, and a fast tokenizer must not be used by two at once.
        self.processor = copy.deepcopy(pretrained.processor)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.lock = threading.RLock()
        self._template = self.processor.chat_template or self.tokenizer.chat_template
        self._bos = self.tokenizer.bos_token
        # An encoder's input keeps that end marker; a causal model would stop there.
        self._appends_eos = (
            self.tokenizer("a")["input_ids"][-1] == self.tokenizer.eos_token_id and not pretrained.seq2seq
        )
        tokens = {kind: getattr(self.processor, f"{kind}_token", None) for kind in pretrained.preprocessors}
        tokens["image"] = getattr(self.processor, "boi_token", tokens.get("image"))  # Gemma 3 expands this one
        self._placeholders = {kind: str(token) for kind, token in tokens.items() if token}
        self._openers: tuple[str, ...] = ()
        self._reply_header = None
        controls = [
            token for token in self.tokenizer.convert_ids_to_tokens(sorted(pretrained.control_ids)) if token[1:]
        ]
        self._controls = re.compile("|".join(map(re.escape, [*controls, *self._placeholders.values()])) or "(?!)")
        if self._template:
            before, _, after = self.apply_template([self.message("user", "\0")]).partition("\0")
            self._openers = tuple(
                token for token in self.tokenizer.get_added_vocab() if token.strip() and token in before
            )
            self._reply_header = after.strip()

    def inert(self, text: str) -> str:
        """Text from a model or a tool, in which a spelt-out control token cannot end a turn or stand for media."""
        return self._controls.sub(lambda match: f"{match[0][0]}\N{ZERO WIDTH SPACE}{match[0][1:]}", text)

    def message(self, role: str, *parts: str | Media) -> Message:
        """In the form that this model's template takes."""
        if not self.pretrained.multimodal:
            return {"role": role, "content": "".join(map(str, parts))}
        typed = [{"type": "text", "text": p} if isinstance(p, str) else {"type": p.kind, p.kind: ""} for p in parts]
        return {"role": role, "content": typed}

    def check_media(self, media: Sequence[Media]) -> None:
        for kind in {item.kind for item in media} - self.pretrained.preprocessors.keys():
            raise RowError(f"the model '{self.pretrained.path}' takes no {kind}")

    @property
    def has_template(self) -> bool:
        return bool(self._template)

    @cached_property
    def closing(self) -> str:
        """What the template puts after a finished reply."""
        text = self.apply_template([self.message("user", "a"), self.message("assistant", "\0")])
        return text.partition("\0")[2]

    @cached_property
    def end_markers(self) -> list[str]:
        return self.tokenizer.convert_ids_to_tokens(sorted(self.pretrained.eos_ids))

    def without_end(self, text: str) -> str:
        return next((text.removesuffix(marker) for marker in self.end_markers if text.endswith(marker)), text)

    def continuation(self, text: str) -> list[int]:
        """Ids for text in the middle of a sequence, where a tokenizer must not add a BOS or a leading space."""
        with self.lock:
            return self.tokenizer(self.tokenizer.eos_token + text, add_special_tokens=False, verbose=False)[
                "input_ids"
            ][1:]

    def is_rendered(self, text: str) -> bool:
        return text.startswith(self._openers) or bool(self._reply_header and self._reply_header in text)

    def is_chat(self, example: Example) -> bool:
        """Whether the chat template applies. A bare string may be meant as it is, or be rendered already."""
        if example.recorded:
            return False
        if not example.plain:
            if not self._template:
                raise RowError("the row holds messages, but the model has no chat template")
            return True
        if not (self._template and self.config.chat_template) or all(m["role"] != "user" for m in example.messages):
            return False
        if not self.is_rendered(str(example.prompt)):
            return True
        if example.messages[0]["role"] == "system":
            raise RowError("the prompt is already rendered, so a system prompt cannot be added to it")
        return False

    def render(self, example: Example, messages: list[Message] | None = None) -> str:
        """The example's text, or that of its first `messages`. Unless the assistant spoke last, it opens a reply."""
        messages = example.messages if messages is None else messages
        if self.is_chat(example):
            self._check_tools(example)
            text = self.apply_template(messages, tools=example.tools, continue_final_message=example.prefilled)
        else:
            text = "".join(self.content(m) + ("\n\n" if m["role"] == "system" else "") for m in messages)
        if messages is example.messages:
            for kind, placeholder in self._placeholders.items():
                found, items = text.count(placeholder), sum(media.kind == kind for media in example.media)
                if found != items:
                    raise RowError(f"after the chat template it has {found} of '{placeholder}' for {items} {kind}(s)")
        return text

    def _check_tools(self, example: Example) -> None:
        if example.tools and "tools" not in str(self._template):
            raise RowError(
                "the model's chat template would leave out its tools; data.columns {tools: null} allows that"
            )
        if "tool_calls" not in str(self._template) and any(message.get("tool_calls") for message in example.messages):
            raise RowError("the model's chat template would leave out its tool calls")

    def content(self, message: Message) -> str:
        if isinstance(message["content"], str):
            return message["content"]
        return "".join(
            part["text"] if part["type"] == "text" else self._placeholders[part["type"]] for part in message["content"]
        )

    def apply_template(self, messages: list[Message], **options: Any) -> str:
        owner = self.processor if self.processor.chat_template else self.tokenizer
        # Unused without tokenising, but SmolVLM's processor warns on every call that lacks them (transformers 5.17).
        options |= {} if owner is self.tokenizer else {"processor_kwargs": {"padding": False}}
        reply = messages[-1]["role"] != "assistant"
        try:
            return owner.apply_chat_template(messages, add_generation_prompt=reply, tokenize=False, **options)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RowError(f"the model's chat template refuses it: {first_line(error)}") from error

    def tokenize(self, text: str, offsets: bool = False) -> dict[str, list[Any]]:
        with self.lock:
            special = self._adds_special(text)
            encoded = self.tokenizer(text, add_special_tokens=special, return_offsets_mapping=offsets, verbose=False)
        return {name: values[:-1] if special and self._appends_eos else values for name, values in encoded.items()}

    def _adds_special(self, text: str) -> bool:
        """Exactly one BOS: the tokenizer adds its own only where the text has none."""
        return not (self._bos and text.startswith(self._bos))

    def prompt(self, text: str, media: list[Media]) -> Prompt:
        if not media:
            return Prompt(self.tokenize(text)["input_ids"], text)
        decoded = self.decode(media)
        try:
            with self.lock:
                options = {"add_special_tokens": self._adds_special(text), "return_tensors": "pt"}
                outputs = dict(self.processor(text=[text], **_processor_inputs(decoded), **options))
        except (ValueError, RuntimeError, IndexError, StopIteration) as error:
            raise RowError(f"the model's processor refuses it: {first_line(error)}") from error
        for name in ("attention_mask", "video_metadata"):
            outputs.pop(name, None)
        numbers = sum(value.numel() for value in outputs.values() if is_tensor(value) and value.is_floating_point())
        ids, bare_ids = outputs.pop("input_ids")[0].tolist(), self.tokenize(text)["input_ids"]
        return Prompt(ids, text, outputs, numbers // _NUMBERS_PER_PATCH, bare_ids=bare_ids, decoded=decoded)

    def decode(self, media: list[Media]) -> dict[MediaKind, list[Any]]:
        decoders = {"image": decode_image, "video": decode_video, "audio": self._decode_audio}
        decoded: dict[MediaKind, list[Any]] = {}
        for item in media:
            decoded.setdefault(item.kind, []).append(decoders[item.kind](item, self.config.media))
        return decoded

    def _decode_audio(self, item: Media, limits: MediaConfig) -> tuple[Any, int]:
        extractor = self.pretrained.preprocessors["audio"]
        rate = extractor.sampling_rate
        wave = decode_audio(item, limits, rate)
        window = getattr(extractor, "n_samples", None)  # the extractor would cut the rest off without a word
        if window and len(wave) > window:
            seconds = f"{len(wave) / rate:.1f} seconds; the model hears at most {window / rate:g}"
            raise RowError(f"the audio '{item.reference}' has {seconds}")
        return wave, rate


def _processor_inputs(decoded: dict[MediaKind, list[Any]]) -> dict[str, Any]:
    inputs: dict[str, Any] = {}
    if images := decoded.get("image"):
        inputs["images"] = [images]
    if videos := decoded.get("video"):
        frames, metadata = map(list, zip(*videos, strict=True))
        inputs |= {"videos": [frames], "video_metadata": [metadata], "do_sample_frames": False}
    if clips := decoded.get("audio"):
        inputs |= {"audio": [wave for wave, _ in clips], "sampling_rate": clips[0][1]}
    return inputs
