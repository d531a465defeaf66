"""The one object per model that renders conversations, says what of them is trained, and reads responses."""

import os.path
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from lightrft_like.data.chat.reasoning import OPEN, is_unfinished, learn_reasoning
from lightrft_like.data.chat.rendering import Renderer, one_call_a_turn
from lightrft_like.data.chat.replies import ReplyWriter
from lightrft_like.data.chat.responses import Response, ResponseReader
from lightrft_like.data.chat.template import ANSWER, QUESTION, Kwargs, Template, Tools, parts_of, words_of
from lightrft_like.data.chat.tokens import RoleHeaders, SpecialTokens
from lightrft_like.data.chat.tool_calls import ARGUMENTS, LAST_VALUE, CallFormat, calling, with_short_ids
from lightrft_like.data.types import Message, RowError


@dataclass(frozen=True)
class TrainedTurn:
    context: str  # the prompt from which the model would sample this turn
    completion: str  # what it would write, up to and with its stop token
    media: int  # how many images, videos and clips the context holds


class ChatFormat:
    """Without a chat template it still knows the stop tokens, and reads responses."""

    def __init__(self, processor: Any, multimodal: bool, declared_stop_ids: Collection[int]) -> None:
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.template = Template(processor, multimodal)
        self.calls = CallFormat(self.template)
        call_turn = self.calls.for_template(self.calls.probe_turn()) if self.calls.writes else None
        self.reasoning = learn_reasoning(self.template, call_turn)
        self.headers = RoleHeaders(self.tokenizer, self.template)
        self._tokens = SpecialTokens(self.tokenizer, declared_stop_ids, self.template, self.calls, self.reasoning)
        self.endings = self._tokens.endings
        self.stop_ids = self._tokens.stop_ids
        self.stop_tokens = self._tokens.stop_tokens
        self.control_ids = self._tokens.control_ids
        self._renderer = Renderer(self.template, self.reasoning, self.calls)
        self._writer = ReplyWriter(self._renderer, self.endings)
        self._reader = ResponseReader(self.tokenizer, self._tokens, self._writer, self.headers.reply)

    # Writing

    def prompt(self, messages: Sequence[Message], tools: Tools, kwargs: Kwargs) -> str:
        """The text from which the model samples. If the assistant spoke last, the model continues that turn."""
        messages = self._prepared(messages)
        *earlier, last = messages
        if last["role"] != "assistant":
            return self._renderer.render(messages, True, tools, kwargs)
        if last.get("tool_calls"):
            raise RowError("its prompt ends in a tool call, which has no result yet and cannot be continued")
        begun = words_of(last)
        if self.reasoning.native and is_unfinished(begun):
            reasoning = begun.lstrip().removeprefix(OPEN).lstrip()
            last = last | {"content": "", "reasoning_content": reasoning + ANSWER}
        else:
            last = last | {"content": begun + ANSWER}
        kwargs = self.with_thinking([last], kwargs)
        context = self._context(earlier, tools, kwargs)
        return context + self._writer.completion(last, context, kwargs).partition(ANSWER)[0]

    def trained_turns(
        self, messages: Sequence[Message], tools: Tools, kwargs: Kwargs, append_only: bool = False
    ) -> list[TrainedTurn]:
        """Each assistant turn that has a weight, in the context that it would have when sampled.

        A template may rewrite earlier turns, so a context need not begin with the turn before it. With `append_only`
        it does, as in an episode.
        """
        messages = self._prepared(messages)
        trained = [i for i, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight") != 0]
        kwargs = self.with_thinking([messages[index] for index in trained], kwargs)
        turns: list[TrainedTurn] = []
        for previous, index in zip([0, *trained], trained, strict=False):
            if self.reasoning.native and is_unfinished(words_of(messages[index])):
                raise RowError(f"message {index + 1} opens {OPEN} and never closes it")
            if _continues(messages, index):
                turns.append(self._continued_turn(messages[: index + 1], tools, kwargs))
                continue
            context = self._trained_context(_with_continuations_joined(messages[:index]), tools, kwargs)
            if append_only and turns and not context.startswith(so_far := turns[-1].context + turns[-1].completion):
                end = self._writer.ending(messages[previous]).token
                context = so_far + self.between(messages[previous + 1 : index], end, kwargs)
            completion = self._writer.completion(messages[index], context, kwargs)
            turns.append(TrainedTurn(context, completion, _media_in(messages[:index])))
        return turns

    def _continued_turn(self, messages: Sequence[Message], tools: Tools, kwargs: Kwargs) -> TrainedTurn:
        """The prompt has begun the reply, and only the rest is trained."""
        *earlier, whole = _with_continuations_joined(messages)
        kwargs = self.with_thinking([whole], kwargs)
        context = self._trained_context(earlier, tools, kwargs)
        text = context + self._writer.completion(whole, context, kwargs)
        begun = self.prompt([*earlier, messages[-2]], tools, kwargs)
        if not text.startswith(begun):
            raise RowError("its prompt begins the reply, and the chat template does not let the completion continue it")
        return TrainedTurn(begun, text.removeprefix(begun), _media_in(earlier))

    def transcript(self, messages: Sequence[Message], tools: Tools, kwargs: Kwargs) -> str:
        """A finished conversation for a reward model: the template's own text, unless that lacks the last reasoning."""
        messages = _with_continuations_joined(self._prepared(messages))
        *earlier, last = messages
        if last["role"] != "assistant":
            return self._renderer.render(messages, True, tools, kwargs)
        if self._writer.writes_whole(last, kwargs):
            return self._renderer.render(messages, False, tools, kwargs)
        kwargs = self.with_thinking([last], kwargs)
        context, ending = self._context(earlier, tools, kwargs), self._writer.ending(last)
        return context + self._writer.completion(last, context, kwargs) + ending.after_token

    def between(self, observations: Sequence[Message], stop_token: str | None, kwargs: Kwargs) -> str:
        """The text from the end of the model's turn to where it speaks again. `stop_token` is None if it was cut off.

        It comes from a made-up conversation, so it does not matter if the template rewrites earlier turns.
        """
        turn: Message = {"role": "assistant", "content": ANSWER}
        marker = ANSWER
        if not self.calls.any_id:
            observations = list(map(with_short_ids, observations))
        if results := [message for message in observations if "tool_call_id" in message]:
            *others, last = results if self.calls.parallel else results[:1]
            calls = [calling(result["name"], {}, result["tool_call_id"]) for result in others]
            calls.append(calling(last["name"], ARGUMENTS, last["tool_call_id"]))
            turn, marker = {"role": "assistant", "content": "", "tool_calls": calls}, LAST_VALUE
        messages = [{"role": "user", "content": QUESTION}, turn, *observations]
        followed = self._renderer.render(messages, True, None, kwargs).partition(marker)[2]
        written = self._writer.written(turn, kwargs).partition(marker)[2].removesuffix(self._writer.ending(turn).token)
        rest = followed[len(os.path.commonprefix([written, followed])) :]  # noqa: RUF071 - not paths
        first = self._tokens.pattern.match(rest)
        if stop_token is not None and first and first[0] in (stop_token, *self.endings.closers):
            return rest[first.end() :]  # the model has written it, or another one in its place
        return rest

    def continuing(self, prompt: str, turn: Message) -> str:
        """What the model would write after a prompt to which no template applies, with one stop token."""
        text = words_of(turn)
        if reasoning := turn.get("reasoning_content"):
            text = self.reasoning.block(reasoning) + text
        if self.reasoning.is_opened_by(prompt) and text.lstrip().startswith(opening := self.reasoning.open.strip()):
            text = text.lstrip().removeprefix(opening).lstrip()
        if text.rstrip().endswith(self.stop_tokens):
            return text.rstrip()
        return text + (self.endings.reply.token if self.headers.is_rendered(prompt) else self.tokenizer.eos_token or "")

    def with_thinking(self, turns: Sequence[Message], kwargs: Kwargs) -> Kwargs:
        """Turns with reasoning are sampled with thinking switched on, so they are trained that way too."""
        switch = self.reasoning.switch
        if not (switch and any(map(self.reasoning_of, turns))):
            return kwargs
        if not kwargs.get(switch, True):
            raise RowError(f"a reply has reasoning, but chat_template_kwargs sets {switch} to false")
        return {**kwargs, switch: True}

    def thinking_is_off(self, kwargs: Kwargs) -> bool:
        """Whether the template has a switch for thinking, and these settings or its own default leave it off."""
        switch = self.reasoning.switch
        if not switch:
            return False
        return self.template.probe([], kwargs) != self.template.probe([], {**kwargs, switch: True})

    def thinks(self, kwargs: Kwargs) -> bool:
        """Whether the model is expected to reason before it answers."""
        if self.reasoning.switch:
            return not self.thinking_is_off(kwargs)
        return self.reasoning.is_opened_by(self._writer.begun(kwargs))

    def reasoning_of(self, message: Message) -> str:
        return self.reasoning.of(message)

    def _prepared(self, messages: Sequence[Message]) -> Sequence[Message]:
        messages = [self._without_stop_token(m) if m["role"] == "assistant" else m for m in messages]
        if not any(message.get("tool_calls") for message in messages) or not self.calls.writes:
            return messages
        messages = [self.reasoning.with_remark_as_reasoning(message) for message in messages]
        if not self.calls.any_id:
            messages = list(map(with_short_ids, messages))
        return messages if self.calls.parallel else one_call_a_turn(messages)

    def _without_stop_token(self, turn: Message) -> Message:
        """Some data has the end marker in its replies, and the template adds its own."""
        text = words_of(turn).rstrip()
        token = next((token for token in self.stop_tokens if text.endswith(token)), None)
        return turn | {"content": text.removesuffix(token)} if token else turn

    def _context(self, messages: Sequence[Message], tools: Tools, kwargs: Kwargs) -> str:
        if messages:
            return self._renderer.render(messages, True, tools, kwargs)
        # The assistant speaks first. transformers renders no empty conversation.
        text = self._renderer.render([{"role": "assistant", "content": ANSWER}], False, tools, kwargs)
        return text.partition(ANSWER)[0].removesuffix(self.reasoning.answer_open)

    def _trained_context(self, messages: Sequence[Message], tools: Tools, kwargs: Kwargs) -> str:
        """Text beside a call is trained in its own turn, so a later context may lack it if the template drops it."""
        try:
            return self._context(messages, tools, kwargs)
        except RowError:
            bare = [m | {"content": ""} if m.get("tool_calls") and m.get("weight") != 0 else m for m in messages]
            return self._context(bare, tools, kwargs)

    # Reading

    def text(self, ids: Sequence[int], prompt: str = "", stops: Sequence[str] = (), growing: bool = False) -> str:
        """A response as rewards see it: `<think>...</think>` and the answer, without control tokens.

        The last token may run past a stop string. It is trained whole, but the excess is left out here.
        While the response is `growing`, what may be the start of a mark is held back.
        """
        return self._reader.text(ids, prompt, stops, growing)

    def parse(self, ids: Sequence[int], prompt: str = "", tools: Tools = None) -> Response:
        """Calls are read only if there are `tools`, and only after the reasoning."""
        return self._reader.parse(ids, prompt, tools)

    @property
    def response_template(self) -> dict[str, Any] | None:
        """The one with which transformers' parser reads this model's tool calls, if any can."""
        parser = self._reader.call_parser
        return parser.response_template if parser else None


def _continues(messages: Sequence[Message], index: int) -> bool:
    """Whether this message goes on with an assistant turn that the prompt began."""
    if index == 0 or messages[index]["role"] != "assistant":
        return False
    before = messages[index - 1]
    return before["role"] == "assistant" and before.get("weight") == 0 and not before.get("tool_calls")


def _with_continuations_joined(messages: Sequence[Message]) -> list[Message]:
    joined: list[Message] = []
    for index, message in enumerate(messages):
        if _continues(messages, index) and message.get("weight") != 0:
            begun = joined.pop()
            message = begun | {"weight": 1} | message | {"content": words_of(begun) + words_of(message)}
        joined.append(message)
    return joined


def _media_in(messages: Sequence[Message]) -> int:
    return sum(part["type"] != "text" for message in messages for part in parts_of(message))
