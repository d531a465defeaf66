"""`lightrft-like chat`: a conversation with a model, typed or piped in."""

import importlib
import logging
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from lightrft_like.config.inference import Inference
from lightrft_like.data.encoding.encoder import Encoder
from lightrft_like.data.media.markers import media_of
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.types import Example, Media, MediaKind, Message, RowError
from lightrft_like.distributed import World
from lightrft_like.engines.base import Request
from lightrft_like.engines.native.engine import NativeEngine
from lightrft_like.engines.sampling import Sampler
from lightrft_like.errors import UserError
from lightrft_like.models.ilql import with_heads
from lightrft_like.models.loading import ModelLoader
from lightrft_like.models.probe import media_samples
from lightrft_like.rewards.model import is_scalar
from lightrft_like.runs.progress import messages_shown
from lightrft_like.strategies import make_strategy
from lightrft_like.tools.terminal import printable

log = logging.getLogger(__name__)
_HELP = """\
/image FILE, /audio FILE, /video FILE   attach it to your next message
/reset                                  forget the conversation
/quit                                   leave, as Ctrl-D does; Ctrl-C drops a reply
A line that ends in \\ goes on in the next. A message that begins with / is written //."""


class _Echo(Sampler):
    """Prints a reply as it grows."""

    prompt = ""
    shown = ""

    def finish_reason(self, ids: list[int], limit: int | None) -> str | None:
        text = self.pretrained.chat.text(ids, self.prompt, self.config.stop, growing=True)
        self.show(text.rstrip("\N{REPLACEMENT CHARACTER}"))
        return super().finish_reason(ids, limit)

    def show(self, text: str) -> None:
        if text.startswith(self.shown):  # it may not be, for as long as a character is incomplete
            print(printable(text[len(self.shown) :]), end="", flush=True)
            self.shown = text


class Chat:
    def __init__(self, inference: Inference) -> None:
        self.config, world = inference.config, World.single()
        config = self.config
        self.pretrained = pretrained = Pretrained(config.model)
        if is_scalar(pretrained.config):
            raise UserError(f"model.path: '{pretrained.path}' is a reward model, which scores and does not write")
        self.encoder = Encoder(pretrained, config.data)
        strategy = make_strategy(config.strategy, config.model.precision, world)
        actor = ModelLoader(config.model, pretrained, media_samples(self.encoder), world).actor(strategy.dtype)
        self.model = strategy.frozen(with_heads(actor, pretrained.path, None, learns=False))
        self.engine = NativeEngine(config.rollout.model_copy(update={"prompts_per_step": 1}), pretrained, strategy)
        self.engine.sampler = self.echo = _Echo(config.rollout, pretrained)
        self.remembers, self.turn = self.encoder.has_template and config.data.chat_template, 0
        self.reset()

    def reset(self) -> None:
        system = self.config.data.system_prompt
        self.messages: list[Message] = [self.encoder.message("system", system)] if system else []
        self.media: list[Media] = []
        self.attached: list[Media] = []

    def take(self, line: str) -> None:
        word, _, rest = line.strip().partition(" ")
        kind: Any = word[1:]
        if not word.startswith("/") or word.startswith("//"):
            self.say(line.lstrip()[1:] if word.startswith("/") else line)
        elif kind in get_args(MediaKind):
            self.attach(media_of(kind, rest.strip().strip("'\""), Path(), None))
        elif word == "/reset":
            self.reset()
        elif word == "/help":
            print(_HELP, file=sys.stderr)
        else:
            raise RowError(f"unknown command '{word}'\n{_HELP}")

    def attach(self, media: Media) -> None:
        self.encoder.check_media([media])
        self.encoder.decode([media])  # so that a bad file is refused now, and not with every later message
        self.attached.append(media)

    def say(self, text: str) -> None:
        encoder, rollout, (attached, self.attached) = self.encoder, self.config.rollout, (self.attached, [])
        messages = [*self.messages, encoder.message("user", *attached, encoder.inert(text))]
        example = Example(messages, self.media + attached, text, {}, plain=not self.remembers)
        prompt = encoder.prompt(encoder.render(example), example.media)
        if (room := (self.pretrained.context or sys.maxsize) - len(prompt.ids)) <= 0:
            raise RowError(f"{len(prompt.ids)} tokens leave no room in the model's context; /reset starts afresh")
        self.turn += 1
        self.echo.prompt, self.echo.shown = prompt.text, ""
        seeds, limit = [(self.config.run.seed, self.turn)], min(room, rollout.max_new_tokens)
        try:
            with self.engine.awake(self.model):
                ((reply,),) = self.engine.generate([Request(prompt, seeds, rollout.eval_temperature, limit=limit)])
            self.echo.show(said := encoder.chat.text(reply.ids, prompt.text, rollout.stop))
        finally:
            print(flush=True)
        if reply.truncated:
            log.warning("The reply was cut off after %d tokens.", limit)
        if self.remembers:
            self.messages, self.media = [*messages, encoder.message("assistant", encoder.inert(said))], example.media


def _line(prompt: str) -> str:
    try:
        return input(prompt).encode().decode("utf-8-sig").removesuffix("\r")
    except UnicodeError:
        raise UserError("the input is not UTF-8 text") from None


def _messages(typed: bool) -> Iterator[str]:
    with suppress(EOFError):
        while (line := _line("> " * typed)).strip() not in ("/quit", "/exit"):
            while line.endswith("\\"):
                line = f"{line[:-1]}\n{_line('. ' * typed)}"
            if line.strip():
                yield line


def chat(inference: Inference) -> None:
    """Replies go to the standard output, and all else to the standard error. Piped input stops at a mistake."""
    typed = sys.stdin.isatty()
    with messages_shown(True):
        for warning in inference.warnings:
            log.warning("%s", warning)
        session = Chat(inference)
        if not session.remembers:
            log.info("Without a chat template, each message is continued by itself.")
        if typed:
            with suppress(ImportError):
                importlib.import_module("readline")  # gives `input` editing and a history
            log.info("%s", _HELP)
        for number, line in enumerate(_messages(typed), 1):
            try:
                session.take(line)
            except RowError as error:
                if not typed:
                    raise UserError(f"message {number}: {error}") from None
                print(printable(f"error: {error}"), file=sys.stderr)
            except KeyboardInterrupt:
                if not typed:
                    raise
        if session.attached:
            log.warning("No message followed the last attachment, so it was not sent.")
