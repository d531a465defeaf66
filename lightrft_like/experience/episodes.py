"""Episodes of several turns, with tools or an environment.

Tokens are only ever appended, so each is trained in the context in which it was sampled. All of a rank's episodes
advance together: while some wait for a tool, the engine generates for the others.
"""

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
from lightrft_like.data.types import Example, Group, Media, Message, Prompt, Rollout, RowError, computed
from lightrft_like.engines.base import Engine, Request, Seed
from lightrft_like.errors import UserError
from lightrft_like.experience.actions import Observation, Tools, parts_of, step_result
from lightrft_like.rewards.calling import Overdue, Worker, awaited, call_with, in_background

_QUICK_TOOL_SECONDS = 0.1  # the episodes whose tools answer within this time go on in one batch
_IDLE_SECONDS = 0.25  # between two calls of the engine while all episodes wait for their tools


class EpisodeRunner:
    def __init__(
        self,
        config: RolloutConfig,
        encoder: Encoder,
        tools: Sequence[Callable[..., Any]],
        environment: Callable[[], Any] | None,
        prompt_limit: int | None,
    ) -> None:
        """`environment` makes an instance, of which each episode gets its own."""
        self.config = config
        self.encoder = encoder
        self.tools = Tools(tools, config.timeout_seconds)
        self.environment = environment
        self.prompt_limit = prompt_limit
        if tools and not encoder.chat.response_template:
            fault = "cannot write a tool call"
            if encoder.chat.calls.writes:
                fault = "writes tool calls in a form that cannot be read back"
            raise UserError(f"rollout.tools: the chat template {fault}; give another one as model.chat_template")

    def run(self, engine: Engine, groups: Sequence[Group], requests: Sequence[Request]) -> None:
        """Give each group its rollouts. Its request has the seeds and the temperature for the first turn."""
        episodes_by_group = [
            [Episode(self, group, seed, request.temperature) for seed in request.seeds]
            for group, request in zip(groups, requests, strict=True)
        ]
        try:
            if self.environment:
                self._reset(episodes_by_group)
            limit = self.turn_limit(self.config.max_new_tokens)
            first_turns = {
                replace(request, prompt=group.prompt, limit=limit): episodes  # a reset may have changed the prompt
                for group, request, episodes in zip(groups, requests, episodes_by_group, strict=True)
            }
            self._run_turns(engine, first_turns)
        except RowError as error:
            raise UserError(f"rollout: an observation cannot be shown to the model: {error}") from error
        finally:
            awaited([episode.close() for episodes in episodes_by_group for episode in episodes], lenient=True)
        for group, episodes in zip(groups, episodes_by_group, strict=True):
            group.rollouts = [episode.to_rollout() for episode in episodes]

    def turn_limit(self, tokens_left: int) -> int:
        return min(tokens_left, self.config.max_turn_tokens or tokens_left)

    def message(self, role: str, parts: Sequence[str | Media]) -> Message:
        """An observation's message. Control tokens that its text spells out stay text."""
        escaped = [self.encoder.inert(part) if isinstance(part, str) else part for part in parts]
        return self.encoder.message(role, *escaped)

    def _run_turns(self, engine: Engine, generating: dict[Request, list["Episode"]]) -> None:
        """Until it ends, an episode is either `generating` a turn, or `acting` on that turn in the background."""
        acting: dict[Future[list[Observation]], Episode] = {}
        engine.submit(list(generating))
        while (finished := engine.collect(expecting=bool(generating or acting))) is not None:
            started = {}
            for request, turns in finished.items():
                for episode, turn in zip(generating.pop(request), turns, strict=True):
                    tool_calls = episode.add_turn(turn)
                    started[in_background(episode.act(tool_calls))] = episode
            acting |= started
            wait(started, _QUICK_TOOL_SECONDS)
            if not generating:
                wait(acting, _IDLE_SECONDS, FIRST_COMPLETED)

            for future in [future for future in acting if future.done()]:
                episode = acting.pop(future)
                next_turn = episode.observe(future.result())
                if next_turn:
                    generating[next_turn] = [episode]
                    engine.submit([next_turn])

    def _reset(self, episodes_by_group: list[list["Episode"]]) -> None:
        observations = iter(awaited([episode.reset() for episodes in episodes_by_group for episode in episodes]))
        for episodes in episodes_by_group:
            first, *others = [next(observations) for _ in episodes]
            if any(other != first for other in others):
                raise UserError(
                    "rollout.environment: a prompt's samples began differently; `reset` must go by its `seed`"
                )
            if first:
                self._add_to_prompt(episodes[0].group, episodes[0].example, first)

    def _add_to_prompt(self, group: Group, example: Example, parts: list[str | Media]) -> None:
        """The first observation joins the prompt's last message."""
        if example.prefilled or self.encoder.is_rendered(example):
            raise RowError("the prompt has already opened the model's turn, so the first one has no place in it")
        new_media = [part for part in parts if isinstance(part, Media)]
        self.encoder.check_media(new_media)
        *earlier, last = example.messages
        last = last | {"content": last["content"] + self.message("user", ["\n", *parts])["content"]}
        group.example = replace(example, messages=[*earlier, last], media=example.media + new_media)
        group.prompt = spliced(self.encoder, [self.encoder.render(group.example)], example.media, new_media)
        if self.prompt_limit and len(group.prompt.ids) > self.prompt_limit:
            raise RowError(f"with the first one the prompt has {len(group.prompt.ids)} tokens, over its limit")


class Episode:
    """One sample. Each turn goes through `add_turn`, `act` and `observe`."""

    def __init__(self, runner: EpisodeRunner, group: Group, seed: Seed, temperature: float) -> None:
        assert group.example is not None
        self.runner = runner
        self.config = runner.config
        self.encoder = runner.encoder
        self.group = group
        self.example = group.example  # as the row has it, while the group's gains the first observation
        self.seed = seed
        self.temperature = temperature
        self.environment: Any = None
        self.rollout = Rollout([], torch.zeros(0, dtype=torch.bool))
        self.mask: list[bool] = []  # for each of the rollout's ids: whether the model wrote it
        self.logprobs_by_turn: list[torch.Tensor] = []
        self.last_observation: str | None = None  # as rendered, up to the start of the model's next turn

    async def reset(self) -> list[str | Media]:
        """Make the environment, and return its first observation."""
        assert self.runner.environment is not None
        self.worker = Worker()  # the one thread from which this environment is called
        seconds = self.config.timeout_seconds
        # The last number of a seed is the sample's place in its group. Without it, all samples of a prompt get the
        # same problem, as they must, since their rewards are compared.
        seed = int(np.random.SeedSequence(self.seed[:-1]).generate_state(1)[0])
        arguments = {"seed": seed, **self.example.columns, "prompt": self.example.prompt}
        try:
            self.environment = await self.worker.within(seconds, self.runner.environment)
            observation = await self.worker.within(seconds, partial(call_with, self.environment.reset, arguments))
        except Overdue:
            raise UserError(f"rollout.environment: `reset` took over rollout.timeout_seconds ({seconds:g})") from None
        self.rollout.environment_reward = 0.0
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            observation = observation[0]  # Gymnasium returns (observation, info)
        return [] if observation is None else parts_of(observation)

    async def close(self) -> None:
        if self.environment is None:
            return
        with closing(self.worker):
            if hasattr(self.environment, "close"):
                await self.worker.within(self.config.timeout_seconds, self.environment.close)

    def add_turn(self, turn: Rollout) -> list[ToolCall]:
        """Append what the model has generated, and return the tool calls in it."""
        rollout = self.rollout
        chat = self.encoder.chat
        text_before = self.group.prompt.text if self.last_observation is None else self.last_observation
        rollout.ids += turn.ids
        self.mask += [True] * len(turn.ids)
        self.logprobs_by_turn.append(computed(turn.sampler_logprobs))
        rollout.text = chat.text(turn.ids, text_before, self.config.stop)
        rollout.finish_reason = turn.finish_reason
        rollout.turns.append({"role": "assistant", "content": rollout.text})
        tools = self.runner.tools.descriptions
        return chat.parse(turn.ids, text_before, tools).tool_calls if tools else []

    async def act(self, tool_calls: list[ToolCall]) -> list[Observation]:
        """Run the turn's tool calls, or else step the environment. No observation means that the episode is over."""
        rollout = self.rollout
        is_last_turn = len(self.logprobs_by_turn) >= self.config.max_turns
        if not tool_calls:
            return [] if self.environment is None else await self._step_environment(is_last_turn)
        if is_last_turn or rollout.finish_reason == "length":
            rollout.finish_reason = "turns" if rollout.finish_reason == "stop" else "length"
            return []
        return await self.runner.tools.run(tool_calls)

    async def _step_environment(self, is_last_turn: bool) -> list[Observation]:
        rollout = self.rollout
        step = partial(self.environment.step, rollout.text)
        try:
            returned = await self.worker.within(self.config.timeout_seconds, step)
        except Overdue:
            rollout.finish_reason = "timeout"
            rollout.environment_reward = None
            return []
        result = step_result(returned)
        rollout.environment_reward = (rollout.environment_reward or 0.0) + (result.reward or 0.0)
        if not (result.done or result.truncated or is_last_turn):
            return [Observation(parts_of("" if result.observation is None else result.observation), {"role": "user"})]
        # A turn also ends as "length" at max_turn_tokens, which does not cut the episode off.
        out_of_tokens = rollout.finish_reason == "length" and len(rollout.ids) >= self.config.max_new_tokens
        if not out_of_tokens:
            rollout.finish_reason = "stop" if result.done else "turns"
        return []

    def observe(self, observations: list[Observation]) -> Request | None:
        """Append them, and ask for the next turn. If they leave no room for it, the episode ends without them."""
        rollout = self.rollout
        if not observations:
            return None
        if self.encoder.pretrained.placeholder_ids.intersection(rollout.tail):
            return None  # the model wrote a media placeholder, which in the next prompt would stand for missing media

        new_media = [part for observation in observations for part in observation.parts if isinstance(part, Media)]
        self.encoder.check_media(new_media)
        text = self._render(observations)
        if new_media:
            context = self._context_with(text, new_media)
            ids = context.ids[len(self.group.prompt.ids) + len(rollout.ids) :]
        else:
            ids = self.encoder.continuation(text, rollout.ids[-1])
        tokens_left = self.config.max_new_tokens - len(rollout.ids) - len(ids)
        if tokens_left <= 0:
            rollout.finish_reason = "length"
            return None

        rollout.ids += ids
        self.mask += [False] * len(ids)
        self.last_observation = text
        if new_media:
            rollout.context = context
            rollout.covered = len(rollout.ids)
        for observation in observations:
            rollout.turns.append(observation.fields | {"content": "".join(map(_as_text, observation.parts))})
        seed = (*self.seed, len(self.logprobs_by_turn))
        prompt = rollout.context or self.group.prompt
        return Request(prompt, [seed], self.temperature, list(rollout.tail), self.runner.turn_limit(tokens_left))

    def _render(self, observations: list[Observation]) -> str:
        """The text between the end of the model's turn and the start of its next one."""
        encoder = self.encoder
        messages = [
            observation.fields | self.runner.message(observation.fields["role"], observation.parts)
            for observation in observations
        ]
        if not (encoder.is_chat(self.example) or encoder.is_rendered(self.example)):
            return "".join(map(encoder.content, messages))
        last_id = self.rollout.ids[-1]
        stop_token = encoder.chat.tokenizer.decode([last_id]) if last_id in encoder.chat.stop_ids else None
        return encoder.chat.between(messages, stop_token, encoder.template_kwargs(self.example))

    def _context_with(self, text: str, new_media: list[Media]) -> Prompt:
        """The whole episode so far and `text`, as one prompt. The processor must see all media together."""
        rollout = self.rollout
        before = rollout.context or self.group.prompt
        pieces = [*(before.pieces or [before.text]), list(rollout.tail), text]
        context = spliced(self.encoder, pieces, self.example.media, before.added + new_media)
        ids_so_far = self.group.prompt.ids + rollout.ids
        if context.ids[: len(ids_so_far)] != ids_so_far:
            raise RowError("the processor encodes earlier media differently once more is added")
        return context

    def to_rollout(self) -> Rollout:
        return replace(self.rollout, mask=torch.tensor(self.mask), sampler_logprobs=torch.cat(self.logprobs_by_turn))


def _as_text(part: str | Media) -> str:
    return part if isinstance(part, str) else f"[{part.kind}]"
