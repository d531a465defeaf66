"""`lightrft-like chat`: a conversation with a model, typed or piped in."""

import logging
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from lightrft_like.config.inference import Inference
from lightrft_like.data.encoding.encoder import Encoder
from lightrft_like.data.media.markers import media_of
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.types import Example, Media, MediaKind, Message, Prompt, RowError
from lightrft_like.distributed import World
from lightrft_like.engines.base import Request
from lightrft_like.engines.generator import Generator
from lightrft_like.engines.native.engine import NativeEngine
from lightrft_like.engines.sampling import Sampler
from lightrft_like.errors import UserError
from lightrft_like.models.probe import media_samples
from lightrft_like.rewards.model import is_scalar
from lightrft_like.runs.progress import messages_shown
from lightrft_like.runs.text import printable
from lightrft_like.strategies import make_strategy

log = logging.getLogger(__name__)
_HELP = """\
/image FILE, /audio FILE, /video FILE   attach it to your next message
/reset                                  forget the conversation
/quit                                   leave, as Ctrl-D does; Ctrl-C drops a reply
A line that ends in \\ goes on in the next. A message that begins with / is written //."""
_STAND_IN_REPLY = "..."


class _StreamingSampler(Sampler):
    """Prints a reply as it grows. The engine asks for `finish_reason` after each token."""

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
        self.config = config = inference.config
        self.pretrained = pretrained = Pretrained(config.model)
        if is_scalar(pretrained.config):
            raise UserError(f"model.path: '{pretrained.path}' is a reward model, which scores and does not write")
        self.encoder = Encoder(pretrained, config.data)
        world = World.single()
        strategy = make_strategy(config.strategy, config.model.precision, world)
        rollout = config.rollout.model_copy(update={"engine": "native"})  # no other engine streams
        self.generator = Generator(config.model, rollout, pretrained, strategy)
        self.generator.start(world, media_samples(self.encoder))
        assert isinstance(self.generator.engine, NativeEngine)
        self.stream = _StreamingSampler(rollout, pretrained)
        self.generator.engine.sampler = self.stream
        self.keeps_history = self.encoder.has_template and config.data.chat_template
        self.turn = 0
        self.reset()

    def reset(self) -> None:
        system = self.config.data.system_prompt
        self.messages: list[Message] = [self.encoder.message("system", system)] if system else []
        self.media: list[Media] = []  # of the messages so far
        self.attached: list[Media] = []  # for the next message

    def handle(self, line: str) -> None:
        """The line is a message or a command."""
        word, _, rest = line.strip().partition(" ")
        kind: Any = word[1:]
        if not word.startswith("/"):
            self.say(line)
        elif word.startswith("//"):
            self.say(line.lstrip()[1:])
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
        encoder = self.encoder
        attached = self.attached
        self.attached = []
        messages = [*self.messages, encoder.message("user", *attached, encoder.inert(text))]
        example = Example(messages, self.media + attached, text, {}, plain=not self.keeps_history)
        reply = self._stream_reply(encoder.prompt(encoder.render(example), example.media))
        if self.keeps_history:
            self._remember(example, reply)

    def _stream_reply(self, prompt: Prompt) -> str:
        rollout = self.config.rollout
        room = (self.pretrained.context or sys.maxsize) - len(prompt.ids)
        if room <= 0:
            raise RowError(f"{len(prompt.ids)} tokens leave no room in the model's context; /reset starts afresh")
        self.turn += 1
        limit = min(room, rollout.max_new_tokens)
        request = Request(prompt, [(self.config.run.seed, self.turn)], rollout.eval_temperature, limit=limit)
        self.stream.prompt = prompt.text
        self.stream.shown = ""
        try:
            with self.generator.awake():
                (reply,) = self.generator.generate([request])
            self.stream.show(reply.text)
        finally:
            print(flush=True)
        if reply.truncated:
            log.warning("The reply was cut off after %d tokens.", limit)
        return reply.text

    def _remember(self, example: Example, reply: str) -> None:
        """Some templates refuse a history with an empty reply, or with one that is all reasoning."""
        encoder = self.encoder
        turn = encoder.message("assistant", encoder.inert(reply))
        try:
            encoder.render(replace(example, messages=[*example.messages, turn, encoder.message("user", "Go on.")]))
        except RowError as error:
            log.warning("That reply is remembered as '%s', since %s", _STAND_IN_REPLY, error)
            turn = encoder.message("assistant", _STAND_IN_REPLY)
        self.messages = [*example.messages, turn]
        self.media = example.media


def _read_line(prompt: str) -> str:
    """Without the byte order mark and the carriage return that a file from Windows has."""
    try:
        return input(prompt).encode().decode("utf-8-sig").removesuffix("\r")
    except UnicodeError:
        raise UserError("the input is not UTF-8 text") from None


def _messages(interactive: bool) -> Iterator[str]:
    with suppress(EOFError):
        while True:
            line = _read_line("> " if interactive else "")
            if line.strip() in ("/quit", "/exit"):
                return
            while line.endswith("\\"):
                line = line[:-1] + "\n" + _read_line(". " if interactive else "")
            if line.strip():
                yield line


def chat(inference: Inference) -> None:
    """Replies go to the standard output, and all else to the standard error. Piped input stops at a mistake."""
    interactive = sys.stdin.isatty()
    with messages_shown(True):
        for warning in inference.warnings:
            log.warning("%s", warning)
        session = Chat(inference)
        if not session.keeps_history:
            log.info("Without a chat template, each message is continued by itself.")
        if interactive:
            with suppress(ImportError):
                import readline  # noqa: F401 - importing it gives `input` editing and a history
            log.info("%s", _HELP)
        for number, line in enumerate(_messages(interactive), 1):
            try:
                session.handle(line)
            except RowError as error:
                if not interactive:
                    raise UserError(f"message {number}: {error}") from None
                print(printable(f"error: {error}"), file=sys.stderr)
            except KeyboardInterrupt:
                if not interactive:
                    raise
        if session.attached:
            log.warning("No message followed the last attachment, so it was not sent.")
