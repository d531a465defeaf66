"""The one object per model that renders conversations, says what of them is trained, and reads responses."""

import json
import os.path
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from lightrft_like.data.chat.endings import Ending, learn_endings
from lightrft_like.data.chat.reasoning import CLOSE, OPEN, learn_reasoning, reply_header, without_reasoning
from lightrft_like.data.chat.rendering import Renderer, one_call_a_turn
from lightrft_like.data.chat.response_template import learn_response_template
from lightrft_like.data.chat.template import ANSWER, QUESTION, Kwargs, Template, Tools, parts_of, words_of
from lightrft_like.data.chat.tool_calls import (
    ARGUMENTS,
    LAST_VALUE,
    NAME,
    PROBE_TOOL,
    CallFormat,
    ToolCall,
    calling,
    read_calls,
    with_short_ids,
)
from lightrft_like.data.types import Message, RowError

# Tags that rewards look for stay in a response even where the tokenizer counts them as special.
_MEANINGFUL_TAG = re.compile("think|answer|reason|box|tool_call", re.IGNORECASE)


@dataclass(frozen=True)
class TrainedTurn:
    context: str  # the prompt from which the model would sample this turn
    completion: str  # what it would write, up to and with its stop token
    media: int  # how many images, videos and clips the context holds


@dataclass(frozen=True)
class Response:
    reasoning: str
    answer: str  # empty if the reasoning never ended
    tool_calls: list[ToolCall]


def _any_of(tokens: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class ChatFormat:
    """Without a chat template it still knows the stop tokens, and reads responses."""

    def __init__(self, processor: Any, multimodal: bool, declared_stop_ids: Collection[int]) -> None:
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.template = Template(processor, multimodal)
        self.calls = CallFormat(self.template)
        call_turn = self.calls.for_template(self.calls.probe_turn()) if self.calls.writes else None
        self.reasoning = learn_reasoning(self.template, call_turn)
        self._renderer = Renderer(self.template, self.reasoning, self.calls)
        self._opening_for = lru_cache(maxsize=64)(self._learn_opening)
        self.header = self._opening({})[0]

        added = {index: token for index, token in self.tokenizer.added_tokens_decoder.items() if token.content.strip()}
        special = {token.content: i for i, token in added.items() if token.special or i in declared_stop_ids}
        declared = [token for token, index in special.items() if index in declared_stop_ids]
        self._special = _any_of(special)
        eos = self.tokenizer.eos_token or ""
        self.endings = learn_endings(self.template, self.calls, self._special, declared, eos, self.reasoning.close)
        # A base model's files do not list the token with which its template ends a turn.
        ends = {self.endings.reply.token, self.endings.call.token} & special.keys()
        self.stop_ids = frozenset({*declared_stop_ids, *(special[token] for token in ends)})
        self.stop_tokens = tuple(token for token, index in special.items() if index in self.stop_ids)
        # End markers and other special tokens that are no part of what the model says.
        self.control_ids = self.stop_ids | {
            index for index, token in added.items() if token.special and not _MEANINGFUL_TAG.search(token.content)
        }
        marks = "".join(self.reasoning.marks)
        in_marks = {token: index for token, index in special.items() if token in marks and index in self.control_ids}
        self._hidden_ids = self.control_ids - set(in_marks.values()) | self.stop_ids
        self._stray_marks = _any_of(in_marks)
        self._controls = _any_of([token for token, index in special.items() if index in self.control_ids])
        self._learn_roles([token.content for token in added.values()])

    def _learn_roles(self, added_tokens: list[str]) -> None:
        """What tells text to which the template has been applied."""
        before_question = self.template.probe([]).partition(QUESTION)[0]
        self._first_tokens = tuple(token for token in added_tokens if token in before_question)
        self._header_has_token = any(token in self.header for token in added_tokens)
        last_token = max((before_question.rfind(token) for token in self._first_tokens), default=None)
        start = before_question.rstrip().rfind("\n") + 1 if last_token is None else last_token
        self._question_header = before_question[start:].strip()
        # Not every family marks these as special.
        self.role_tokens = [token for token in added_tokens if token in self._question_header + self.header]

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
        if self.reasoning.native and _is_unfinished(begun):
            reasoning = begun.lstrip().removeprefix(OPEN).lstrip()
            last = last | {"content": "", "reasoning_content": reasoning + ANSWER}
        else:
            last = last | {"content": begun + ANSWER}
        kwargs = self.with_thinking([last], kwargs)
        context = self._context(earlier, tools, kwargs)
        return context + self._completion(last, context, kwargs).partition(ANSWER)[0]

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
            if self.reasoning.native and _is_unfinished(words_of(messages[index])):
                raise RowError(f"message {index + 1} opens {OPEN} and never closes it")
            if _continues(messages, index):
                turns.append(self._continued_turn(messages[: index + 1], tools, kwargs))
                continue
            context = self._trained_context(_with_continuations_joined(messages[:index]), tools, kwargs)
            if append_only and turns and not context.startswith(so_far := turns[-1].context + turns[-1].completion):
                end = self._ending(messages[previous]).token
                context = so_far + self.between(messages[previous + 1 : index], end, kwargs)
            completion = self._completion(messages[index], context, kwargs)
            turns.append(TrainedTurn(context, completion, _media_in(messages[:index])))
        return turns

    def _continued_turn(self, messages: Sequence[Message], tools: Tools, kwargs: Kwargs) -> TrainedTurn:
        """The prompt has begun the reply, and only the rest is trained."""
        *earlier, whole = _with_continuations_joined(messages)
        kwargs = self.with_thinking([whole], kwargs)
        context = self._trained_context(earlier, tools, kwargs)
        text = context + self._completion(whole, context, kwargs)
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
        if self._writes_whole(last, kwargs):
            return self._renderer.render(messages, False, tools, kwargs)
        kwargs = self.with_thinking([last], kwargs)
        context, ending = self._context(earlier, tools, kwargs), self._ending(last)
        return context + self._completion(last, context, kwargs) + ending.trailing * ending.written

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
            calls = [calling(own["name"], {}, own["tool_call_id"]) for own in others]
            calls.append(calling(last["name"], ARGUMENTS, last["tool_call_id"]))
            turn, marker = {"role": "assistant", "content": "", "tool_calls": calls}, LAST_VALUE
        messages = [{"role": "user", "content": QUESTION}, turn, *observations]
        followed = self._renderer.render(messages, True, None, kwargs).partition(marker)[2]
        own = self._written(turn, kwargs).partition(marker)[2].removesuffix(self._ending(turn).token)
        rest = followed[len(os.path.commonprefix([own, followed])) :]  # noqa: RUF071 - not paths
        first = self._special.match(rest)
        if stop_token is not None and first and first[0] in (stop_token, *self.endings.closers):
            return rest[first.end() :]  # the model has written it, or another one in its place
        return rest

    def continuing(self, prompt: str, turn: Message) -> str:
        """What the model would write after a prompt to which no template applies, with one stop token."""
        text = words_of(turn)
        if reasoning := turn.get("reasoning_content"):
            text = self.reasoning.block(reasoning) + text
        if self._ends_open(prompt) and text.lstrip().startswith(opening := self.reasoning.open.strip()):
            text = text.lstrip().removeprefix(opening).lstrip()
        if text.rstrip().endswith(self.stop_tokens):
            return text.rstrip()
        return text + (self.endings.reply.token if self.is_rendered(prompt) else self.tokenizer.eos_token or "")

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
        return bool(switch) and self.template.probe([], kwargs) != self.template.probe(
            [], {**kwargs, str(switch): True}
        )

    def thinks(self, kwargs: Kwargs) -> bool:
        """Whether the model is expected to reason before it answers."""
        if self.reasoning.switch:
            return not self.thinking_is_off(kwargs)
        return self._ends_open(self._opening(kwargs)[1])

    def reasoning_of(self, message: Message) -> str:
        if message["role"] != "assistant":
            return ""
        return self.reasoning.separated(message).get("reasoning_content") or ""

    def is_rendered(self, text: str) -> bool:
        """Whether the template has been applied to it already."""
        header = self.header.strip()
        if text.startswith(self._first_tokens):
            return True
        return bool(header) and (text.rstrip().endswith(header) or (header in text and self._question_header in text))

    def holds_turns(self, text: str) -> bool:
        """The stricter test for the text of a message: it has a question and a reply, in the template's own tokens."""
        return self._header_has_token and self.header.strip() in text and self._question_header in text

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

    def _completion(self, turn: Message, context: str, kwargs: Kwargs) -> str:
        """The template's own text of the turn where that continues `context`; otherwise it is put together here."""
        marks, reasoning = self.reasoning, self.reasoning_of(turn)
        is_open, is_closed = self._ends_open(context), self._ends_closed(context)
        if reasoning and is_closed:
            raise RowError("a reply has reasoning, but the chat template has thinking off; see chat_template_kwargs")
        begun = self._opening(kwargs)[1]
        usual = context.endswith(begun) if begun.strip() else not (is_open or is_closed)
        if usual and self._writes_whole(turn, kwargs) and (written := self._written(turn, kwargs)).startswith(begun):
            return written.removeprefix(begun)

        bare = without_reasoning(marks.separated(turn))
        answer = words_of(bare).strip()
        if not answer or self._drops_text(bare):
            written = answer + marks.without_empty_block(self._written(bare | {"content": ""}, kwargs))
        else:  # a marker keeps the template from reading tags in the answer
            written = self._written(bare | {"content": ANSWER}, kwargs)
            if usual and not reasoning and written.startswith(begun):
                return written.removeprefix(begun).replace(ANSWER, answer, 1)
            written = marks.without_empty_block(written).replace(ANSWER, answer, 1)
        if is_open:
            return reasoning + marks.close + written
        return marks.block(reasoning) + written if reasoning else written

    def _written(self, turn: Message, kwargs: Kwargs) -> str:
        """The turn as the template writes it after a question: from the header's end to the stop token."""
        text = self._renderer.render([{"role": "user", "content": QUESTION}, turn], False, None, kwargs)
        text, header = text.partition(QUESTION)[2], self._opening(kwargs)[0]
        if not text.startswith(header):
            raise RowError("the model's chat template begins this reply otherwise than it begins one for sampling")
        return self._ending(turn).finish(text.removeprefix(header))

    def _writes_whole(self, turn: Message, kwargs: Kwargs) -> bool:
        """Some templates drop the reasoning even of the last turn, and with it all that precedes a closing tag."""
        bare = without_reasoning(self.reasoning.separated(turn))
        if self._drops_text(bare) or (self.reasoning.native and self.reasoning.close.strip() in words_of(bare)):
            return False
        if not self.reasoning_of(turn):
            return True
        return self._written(turn, kwargs).split() != self._written(bare, kwargs).split()

    def _drops_text(self, turn: Message) -> bool:
        return bool(turn.get("tool_calls") and self.calls.writes and not self.calls.with_text and words_of(turn))

    def _ending(self, turn: Message) -> Ending:
        return self.endings.call if turn.get("tool_calls") else self.endings.reply

    def _opening(self, kwargs: Kwargs) -> tuple[str, str]:
        """The generation prompt after a question: the header, and what the template has begun of the reply."""
        return self._opening_for(json.dumps(kwargs, default=str))

    def _learn_opening(self, kwargs: str) -> tuple[str, str]:
        header = reply_header(self.template, json.loads(kwargs))
        return header, self.template.after_question([], json.loads(kwargs)).removeprefix(header)

    def _ends_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.reasoning.open.strip())

    def _ends_closed(self, prompt: str) -> bool:
        close = self.reasoning.close.strip()
        return prompt.rstrip().endswith(close) and not self.header.endswith(close)  # gpt-oss begins every turn with it

    # Reading

    def text(self, ids: Sequence[int], prompt: str = "", stops: Sequence[str] = (), growing: bool = False) -> str:
        """A response as rewards see it: `<think>...</think>` and the answer, without control tokens.

        The last token may run past a stop string. It is trained whole, but the excess is left out here.
        While the response is `growing`, what may be the start of a mark is held back.
        """
        text = self._decode([token for token in ids if token not in self._hidden_ids])
        text = text[: min((text.find(stop) + len(stop) for stop in stops if stop in text), default=None)]
        if growing and not self.reasoning.uses_think_tags:
            starts = [mark[:end] for mark in self.reasoning.marks for end in range(1, len(mark))]
            text = text.removesuffix(max(filter(text.endswith, starts), key=len, default="")).rstrip()
        if self._ends_open(prompt):
            text = prompt[len(prompt.rstrip()) :] + text  # the line break after the tag
        return self._stray_marks.sub("", self.reasoning.tagged(text, self._is_reasoning(prompt)))

    def parse(self, ids: Sequence[int], prompt: str = "", tools: Tools = None) -> Response:
        """Calls are read only if there are `tools`, and only after the reasoning."""
        said = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        text = self.reasoning.tagged(self._decode(said), self._is_reasoning(prompt))
        if _is_unfinished(text):
            return Response(text.strip().removeprefix(OPEN).strip(), "", [])
        turn = self.reasoning.separated({"role": "assistant", "content": text})
        answer, calls = turn["content"], list[ToolCall]()
        if tools and self.response_template:
            answer, calls = read_calls(answer + self._parser_end, self.response_template, tools)
        return Response(turn.get("reasoning_content", ""), self._controls.sub("", answer).strip(), calls)

    @cached_property
    def response_template(self) -> dict[str, Any] | None:
        """For transformers' parser: the tokenizer's own, or else a learnt one. It must read a made-up call back."""
        if not self.calls.writes:
            return None
        written = self.reasoning.without_empty_block(self._written(self.calls.probe_turn(), {}))
        call = self.reasoning.tagged(written.removesuffix(self.endings.call.token), opened=False)
        own = getattr(self.tokenizer, "response_template", None)
        for template, end in ((own, self.endings.call.token), (learn_response_template(call), "")):
            found = read_calls(call + end, template, [PROBE_TOOL])[1] if template else []
            if [(own.name, own.arguments) for own in found] == [(NAME, ARGUMENTS)]:
                self._parser_end = end  # a tokenizer's own template may close a call at the stop token
                return template
        return None

    def _decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def _is_reasoning(self, prompt: str) -> bool:
        """Whether the prompt stops inside the model's reasoning."""
        if self._ends_open(prompt):
            return True
        if not self.header.strip() or self.header not in prompt:
            return False
        begun = prompt.rpartition(self.header)[2].lstrip()
        return begun.startswith(self.reasoning.open.strip()) and self.reasoning.close.strip() not in begun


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


def _is_unfinished(text: str) -> bool:
    return text.lstrip().startswith(OPEN) and CLOSE not in text
