"""Example -> Prompt: the chat template, the tokenizer and the processor."""

import copy
import threading
from collections.abc import Sequence
from typing import Any

from torch import is_tensor

from lightrft_like.config import DataConfig, MediaConfig
from lightrft_like.data.chat import TrainedTurn
from lightrft_like.data.chat.tokens import any_of
from lightrft_like.data.layouts.messages import text_of
from lightrft_like.data.media.decoding import decode_audio, decode_image, decode_video
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.types import Example, Media, MediaKind, Message, Prompt, RowError
from lightrft_like.errors import UserError, first_line, suggestion

_NUMBERS_PER_PATCH = 3 * 16 * 16  # a usual patch; it only serves to estimate what the media encoders cost


class Encoder:
    def __init__(self, pretrained: Pretrained, config: DataConfig) -> None:
        self.pretrained, self.config = pretrained, config
        # Rows are encoded in a background thread, and a fast tokenizer must not be used by two at once.
        self.processor = copy.deepcopy(pretrained.processor)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.lock = threading.RLock()
        self.chat = pretrained.chat
        self._check_template_kwargs()
        self._bos = self.tokenizer.bos_token
        # Some tokenizers end every text with EOS. An encoder's input keeps it; a causal model would stop there.
        ends_with_eos = self.tokenizer("a")["input_ids"][-1] == self.tokenizer.eos_token_id
        self._strips_eos = ends_with_eos and not pretrained.seq2seq

        tokens = {kind: getattr(self.processor, f"{kind}_token", None) for kind in pretrained.preprocessors}
        tokens["image"] = getattr(self.processor, "boi_token", tokens.get("image"))  # Gemma 3 expands this one
        self._placeholders = {kind: str(token) for kind, token in tokens.items() if token}
        controls = self.tokenizer.convert_ids_to_tokens(sorted(pretrained.control_ids))
        controls = [token for token in controls if len(token) > 1]  # a single character cannot be broken up
        self._controls = any_of([*controls, *self._placeholders.values(), *self.chat.headers.tokens])

    def _check_template_kwargs(self) -> None:
        known = self.chat.template.variables
        unknown = sorted(self.config.chat_template_kwargs.keys() - known)
        if unknown:
            name = unknown[0]
            cause = "the chat template does not use it" if self.has_template else "the model has no chat template"
            raise UserError(f"data.chat_template_kwargs.{name} has no effect: {cause}.{suggestion(name, known)}")

    def inert(self, text: str) -> str:
        """Escapes control tokens in text from a model or a tool, so that they cannot end a turn or stand for media.

        A zero-width space after a token's first character keeps the tokenizer from recognising it.
        """
        return self._controls.sub(lambda match: f"{match[0][0]}\N{ZERO WIDTH SPACE}{match[0][1:]}", text)

    def message(self, role: str, *parts: str | Media) -> Message:
        """In the form that this model's template takes."""
        if not self.pretrained.multimodal:
            return {"role": role, "content": "".join(map(str, parts))}
        typed = [{"type": "text", "text": p} if isinstance(p, str) else {"type": p.kind, p.kind: ""} for p in parts]
        return {"role": role, "content": typed}

    def check_media(self, media: Sequence[Media]) -> None:
        for item in media:
            if item.kind not in self.pretrained.preprocessors:
                raise RowError(f"the model '{self.pretrained.path}' takes no {item.kind}")

    @property
    def has_template(self) -> bool:
        return bool(self.chat.template.source)

    def template_kwargs(self, example: Example) -> dict[str, Any]:
        return self.config.chat_template_kwargs | example.template_kwargs

    def continuation(self, text: str, after: int | None = None) -> list[int]:
        """Ids for text in the middle of a sequence, where a tokenizer must not add a BOS or a leading space.

        `after` is the token before it, which matters if that is a stop token that swallows white space.
        """
        with self.lock:
            anchor = self.tokenizer.eos_token
            if after in self.chat.stop_ids and (token := self.tokenizer.decode([after])) in self.chat.stop_tokens:
                anchor = token
            return self.tokenizer(anchor + text, add_special_tokens=False, verbose=False)["input_ids"][1:]

    def is_chat(self, example: Example) -> bool:
        """Whether the chat template applies. A prompt may be rendered already, or be a string to take as it is."""
        if example.recorded:
            return False
        if not (example.plain or self.has_template):
            raise RowError("the row holds messages, but the model has no chat template")
        questions = [text_of(message["content"]) for message in example.messages if message["role"] == "user"]
        if example.plain and not (self.has_template and self.config.chat_template and questions):
            return False
        was_templated = self.chat.headers.is_rendered if example.plain else self.chat.headers.holds_turns
        if not any(map(was_templated, questions)):
            return True
        if example.messages[0]["role"] in ("system", "developer"):
            raise RowError("the prompt is already rendered, so a system prompt cannot be added to it")
        if not example.plain and [message["role"] for message in example.messages[1:]] not in ([], ["assistant"]):
            raise RowError("a user turn holds text to which the chat template was applied already, beside other turns")
        return False

    def is_rendered(self, example: Example) -> bool:
        """Whether the row came with the chat template applied, so that it has opened the model's turn itself."""
        if not self.has_template or self.is_chat(example):
            return False
        return self.chat.headers.is_rendered(self._joined(example.messages))

    def render(self, example: Example) -> str:
        """The prompt from which the model samples."""
        if self.is_chat(example):
            text = self.chat.prompt(example.messages, example.tools, self.template_kwargs(example))
        else:
            text = self._untemplated(example, example.messages)
        self._check_placeholders(text, example.media)
        return text

    def trained_turns(self, example: Example, append_only: bool = False) -> list[TrainedTurn]:
        if self.is_chat(example):
            kwargs = self.template_kwargs(example)
            turns = self.chat.trained_turns(example.messages, example.tools, kwargs, append_only)
        else:
            *earlier, last = example.messages
            context = self._untemplated(example, earlier)
            trained = last.get("weight") != 0 and (text_of(last["content"]) or last.get("reasoning_content"))
            turns = [TrainedTurn(context, self.chat.continuing(context, last), len(example.media))] if trained else []
        if not turns:
            raise RowError("nothing to train on: every assistant turn is empty or has weight 0")
        for turn in turns:
            self._check_placeholders(turn.context + turn.completion, example.media[: turn.media])
        return turns

    def transcript(self, example: Example) -> str:
        """What a scalar model reads. A reply ends as the template ends one, even if the prompt came rendered."""
        *earlier, last = example.messages
        if self.is_chat(example):
            text = self.chat.transcript(example.messages, example.tools, self.template_kwargs(example))
        elif last["role"] == "assistant":
            context, ending = self._untemplated(example, earlier), self.chat.endings.reply
            trailing = ending.after_token if self.is_rendered(example) else ""
            text = context + self.chat.continuing(context, last) + trailing
        else:
            text = self._untemplated(example, example.messages)
        self._check_placeholders(text, example.media)
        return text

    def _untemplated(self, example: Example, messages: Sequence[Message]) -> str:
        text = self._joined(messages)
        if any(message.get("tool_calls") for message in example.messages):
            raise RowError("its tool calls need the chat template, which does not apply to this row")
        if example.tools and not self.chat.headers.is_rendered(text):  # a rendered prompt describes them itself
            raise RowError("its tools need a chat template; data.columns {tools: null} leaves them out")
        return text

    def _joined(self, messages: Sequence[Message]) -> str:
        return "".join(self.content(m) + ("\n\n" if m["role"] == "system" else "") for m in messages)

    def _check_placeholders(self, text: str, media: Sequence[Media]) -> None:
        for kind, placeholder in self._placeholders.items():
            found, items = text.count(placeholder), sum(item.kind == kind for item in media)
            if found != items:
                raise RowError(f"after the chat template it has {found} of '{placeholder}' for {items} {kind}(s)")

    def content(self, message: Message) -> str:
        if isinstance(message["content"], str):
            return message["content"]
        return "".join(
            part["text"] if part["type"] == "text" else self._placeholders[part["type"]] for part in message["content"]
        )

    def tokenize(self, text: str) -> list[int]:
        with self.lock:
            special = self._adds_special(text)
            ids = self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]
        return ids[:-1] if special and self._strips_eos else ids

    def _adds_special(self, text: str) -> bool:
        """Exactly one BOS: the tokenizer adds its own only where the text has none."""
        return not (self._bos and text.startswith(self._bos))

    def prompt(self, text: str, media: list[Media]) -> Prompt:
        """Tokenises rendered text. With media, the processor expands each placeholder and gives its tensors."""
        if not media:
            return Prompt(self.tokenize(text), text)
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
        ids, bare_ids = outputs.pop("input_ids")[0].tolist(), self.tokenize(text)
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
        window = getattr(extractor, "n_samples", None)  # the extractor would silently cut the rest off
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
