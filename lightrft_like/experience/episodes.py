"""Episodes of several turns. Tokens are only ever appended, and all of a rank's episodes advance together."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from lightrft_like.config import RolloutConfig
from lightrft_like.data.chat import ToolCall
from lightrft_like.data.encoding.encoder import Encoder
from lightrft_like.data.encoding.splicing import spliced
from lightrft_like.data.types import Example, Group, Media, Message, Rollout, RowError
from lightrft_like.engines.base import Engine, Request, Seed
from lightrft_like.errors import UserError
from lightrft_like.experience.actions import Observation, Tools, outcome, parts_of
from lightrft_like.rewards.calling import Overdue, Worker, awaited, call_with, in_background

_GATHER_SECONDS = 0.1  # for quick tools to answer, so that their episodes go on in one batch
_IDLE_SECONDS = 0.25  # between two calls of the engine while it has no work here


class Episode:
    def __init__(self, stage: "EpisodeRunner", group: Group, seed: Seed, temperature: float) -> None:
        assert group.example is not None
        self.stage, self.group, self.seed, self.temperature = stage, group, seed, temperature
        self.example = group.example  # as the row has it; the group's gains the first observation
        self.rollout = Rollout([], torch.zeros(0, dtype=torch.bool))
        self.mask: list[bool] = []
        self.logprobs: list[torch.Tensor] = []
        self.environment: Any = None
        self.observed: str | None = None  # the text that came between the last two turns of the model

    async def reset(self) -> list[str | Media]:
        """All samples of a prompt get the same seed, since their rewards are compared."""
        self.worker = Worker()
        seconds, example = self.stage.config.timeout_seconds, self.example
        seed = int(np.random.SeedSequence(self.seed[:-1]).generate_state(1)[0])
        try:
            self.environment = await self.worker.within(seconds, self.stage.environment or object)
            first = await self.worker.within(
                seconds,
                partial(call_with, self.environment.reset, {"seed": seed, **example.columns, "prompt": example.prompt}),
            )
        except Overdue:
            raise UserError(f"rollout.environment: `reset` took over rollout.timeout_seconds ({seconds:g})") from None
        self.rollout.environment_reward = 0.0
        first = first[0] if isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], dict) else first
        return [] if first is None else parts_of(first)

    async def close(self) -> None:
        if self.environment is not None:
            with closing(self.worker):
                await self.worker.within(self.stage.config.timeout_seconds, getattr(self.environment, "close", object))

    def record(self, turn: Rollout) -> list[ToolCall]:
        """Add the model's turn. Returns the calls that it made."""
        rollout, chat, tools = self.rollout, self.stage.encoder.chat, self.stage.tools.descriptions
        prompt = self.group.prompt.text if self.observed is None else self.observed
        rollout.ids += turn.ids
        self.mask += [True] * len(turn.ids)
        self.logprobs.append(turn.arrays["sampler_logprobs"])
        rollout.text = chat.text(turn.ids, prompt, self.stage.config.stop)
        rollout.finish_reason = turn.finish_reason
        rollout.turns.append({"role": "assistant", "content": rollout.text})
        return chat.parse(turn.ids, prompt, tools).tool_calls if tools else []

    async def act(self, calls: list[ToolCall]) -> list[Observation]:
        """What answers the turn; nothing if the episode is over."""
        stage, rollout = self.stage, self.rollout
        last = len(self.logprobs) >= stage.config.max_turns
        if calls:
            if last or rollout.finish_reason == "length":
                rollout.finish_reason = "turns" if rollout.finish_reason == "stop" else "length"
                return []
            return await stage.tools.run(calls)
        if self.environment is None:
            return []
        try:
            result = await self.worker.within(
                stage.config.timeout_seconds, partial(self.environment.step, rollout.text)
            )
        except Overdue:
            rollout.finish_reason, rollout.environment_reward = "timeout", None
            return []
        observation, reward, done, cut_short = outcome(result)
        rollout.environment_reward = (rollout.environment_reward or 0.0) + (reward or 0.0)
        if done or last or cut_short:
            out_of_tokens = rollout.finish_reason == "length" and len(rollout.ids) >= stage.config.max_new_tokens
            rollout.finish_reason = "length" if out_of_tokens else "stop" if done else "turns"
            return []
        return [Observation(parts_of("" if observation is None else observation), {"role": "user"})]

    def observe(self, observations: list[Observation]) -> Request | None:
        """Append them, and ask for the next turn. If they leave it no room, the episode ends without them."""
        rollout, encoder, config = self.rollout, self.stage.encoder, self.stage.config
        if not observations or encoder.pretrained.placeholder_ids.intersection(rollout.ids[rollout.covered :]):
            return None  # in the next turn's prompt, the model's own placeholder would stand for media
        added = [part for observation in observations for part in observation.parts if isinstance(part, Media)]
        encoder.check_media(added)
        text, context = self._text(observations), rollout.context
        if added:
            before = context or self.group.prompt
            pieces = [*(before.pieces or [before.text]), rollout.tail[:], text]
            context = spliced(encoder, pieces, self.example.media, before.added + added)
            known = self.group.prompt.ids + rollout.ids
            if context.ids[: len(known)] != known:
                raise RowError("the processor encodes earlier media differently once more is added")
        ids = context.ids[len(known) :] if added and context else encoder.continuation(text, rollout.ids[-1])
        if (room := config.max_new_tokens - len(rollout.ids) - len(ids)) <= 0:
            rollout.finish_reason = "length"
            return None
        rollout.ids += ids
        self.observed = text
        self.mask += [False] * len(ids)
        rollout.context, rollout.covered = context, len(rollout.ids) if added else rollout.covered
        rollout.turns += [own.fields | {"content": "".join(map(_in_words, own.parts))} for own in observations]
        seed, limit = (*self.seed, len(self.logprobs)), min(room, config.max_turn_tokens or room)
        return Request(context or self.group.prompt, [seed], self.temperature, rollout.tail[:], limit)

    def _text(self, observations: list[Observation]) -> str:
        encoder = self.stage.encoder
        messages = [own.fields | self.stage.message(own.fields["role"], own.parts) for own in observations]
        if not (encoder.is_chat(self.example) or encoder.is_rendered(self.example)):
            return "".join(map(encoder.content, messages))
        last = self.rollout.ids[-1]
        stop_token = encoder.chat.tokenizer.decode([last]) if last in encoder.chat.stop_ids else None
        return encoder.chat.between(messages, stop_token, encoder.template_kwargs(self.example))

    def finished(self) -> Rollout:
        arrays = {"sampler_logprobs": torch.cat(self.logprobs)}
        return replace(self.rollout, mask=torch.tensor(self.mask), arrays=arrays)


def _in_words(part: str | Media) -> str:
    return part if isinstance(part, str) else f"[{part.kind}]"


class EpisodeRunner:
    """What all episodes share."""

    def __init__(
        self,
        config: RolloutConfig,
        encoder: Encoder,
        tools: Sequence[Callable[..., Any]],
        environment: Callable[[], Any] | None,
        prompt_limit: int | None,
    ) -> None:
        self.config, self.encoder, self.environment, self.prompt_limit = config, encoder, environment, prompt_limit
        self.tools = Tools(tools, config.timeout_seconds)
        if tools and not encoder.chat.response_template:
            fault = "writes tool calls in a form that cannot be read back"
            fault = fault if encoder.chat.calls.writes else "cannot write a tool call"
            raise UserError(f"rollout.tools: the chat template {fault}; give another one as model.chat_template")

    def message(self, role: str, parts: Sequence[str | Media]) -> Message:
        return self.encoder.message(role, *(self.encoder.inert(p) if isinstance(p, str) else p for p in parts))

    def run(self, engine: Engine, groups: Sequence[Group], openings: Sequence[Request]) -> None:
        """Give each group its rollouts. `openings` ask for their first turns."""
        casts = [
            [Episode(self, g, seed, r.temperature) for seed in r.seeds] for g, r in zip(groups, openings, strict=True)
        ]
        everyone = [episode for cast in casts for episode in cast]
        try:
            if self.environment:
                self._reset(casts)
            limit = min(self.config.max_new_tokens, self.config.max_turn_tokens or self.config.max_new_tokens)
            requests = [replace(r, prompt=g.prompt, limit=limit) for g, r in zip(groups, openings, strict=True)]
            self._run(engine, dict(zip(requests, casts, strict=True)))
        except RowError as error:
            raise UserError(f"rollout: an observation cannot be shown to the model: {error}") from error
        finally:
            awaited([episode.close() for episode in everyone], lenient=True)
        for group, cast in zip(groups, casts, strict=True):
            group.rollouts = [episode.finished() for episode in cast]

    def _reset(self, casts: list[list[Episode]]) -> None:
        firsts = iter(awaited([episode.reset() for cast in casts for episode in cast]))
        for cast in casts:
            first, *others = (next(firsts) for _ in cast)
            if any(other != first for other in others):
                raise UserError(
                    "rollout.environment: a prompt's samples began differently; `reset` must go by its `seed`"
                )
            if first:
                self._begin_with(cast[0].group, cast[0].example, first)

    def _begin_with(self, group: Group, example: Example, parts: list[str | Media]) -> None:
        """The first observation joins the prompt's last turn."""
        *earlier, last = example.messages
        if example.prefilled or self.encoder.is_rendered(example):
            raise RowError("the prompt has already opened the model's turn, so the first one has no place in it")
        added = [part for part in parts if isinstance(part, Media)]
        self.encoder.check_media(added)
        content = last["content"] + self.message("user", ["\n", *parts])["content"]
        opened = replace(example, messages=[*earlier, last | {"content": content}], media=example.media + added)
        group.example, group.prompt = opened, spliced(self.encoder, [self.encoder.render(opened)], example.media, added)
        if len(group.prompt.ids) > (self.prompt_limit or np.inf):
            raise RowError(f"with the first one the prompt has {len(group.prompt.ids)} tokens, over its limit")

    def _run(self, engine: Engine, speaking: dict[Request, list[Episode]]) -> None:
        acting: dict[Future[list[Observation]], Episode] = {}
        engine.submit(list(speaking))
        while (turns := engine.collect(expecting=bool(speaking or acting))) is not None:
            begun = {
                in_background(episode.act(episode.record(turn))): episode
                for request, own in turns.items()
                for episode, turn in zip(speaking.pop(request), own, strict=True)
            }
            acting |= begun
            wait(begun, _GATHER_SECONDS)
            if not speaking:
                wait(acting, _IDLE_SECONDS, FIRST_COMPLETED)
            for future in [future for future in acting if future.done()]:
                episode = acting.pop(future)
                if following := episode.observe(future.result()):
                    speaking[following] = [episode]
                    engine.submit([following])

    play = run  # ALIAS


Stage = EpisodeRunner  # ALIAS
