"""The `judge` reward: a language model that compares a group's samples, or scores each by a rubric."""

import itertools
import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from lightrft_like.answers import concluded_answer, read_verdict
from lightrft_like.config import MediaConfig, RolloutConfig
from lightrft_like.data.encoding.judging import comparison, rubric
from lightrft_like.data.types import Example, Group
from lightrft_like.distributed import World
from lightrft_like.engines.base import Request
from lightrft_like.engines.factory import make_engine
from lightrft_like.errors import UserError
from lightrft_like.models.batching import rollouts_of
from lightrft_like.models.loading import ModelLoader
from lightrft_like.models.probe import media_samples
from lightrft_like.rewards.base import LocalReward, Log, reply_of

_SCORE = re.compile(r"(?:score:?)?\s*(-?\d+(?:\.\d+)?)\s*(?:/\s*(\d+))?\.?", re.IGNORECASE)
_AT_ONCE = 128  # questions, which bounds the media in memory


class Judge(LocalReward):
    def load(self, world: World, media: MediaConfig, tokenizer: Any) -> None:
        super().load(world, media, tokenizer)
        config, pretrained = self.config, self.pretrained
        self.limit = pretrained.context and pretrained.context - config.max_new_tokens
        if self.limit is not None and self.limit <= 0:
            raise UserError(
                f"rewards: the judge's max_new_tokens leaves no room in its context of {pretrained.context}"
            )
        loader = ModelLoader(self.model_config, pretrained, media_samples(self.encoder), world)
        self.runner = self.strategy(world).frozen(loader.actor())
        settings = RolloutConfig(engine=config.engine, max_new_tokens=config.max_new_tokens)
        # Each rank's judge works by itself, since a rank may have nothing to be judged.
        self.engine = make_engine(settings, pretrained, self.strategy(World(device=world.device)), self.limit)
        self.engine.start()

    def close(self) -> None:
        if hasattr(self, "engine"):
            self.engine.close()
            del self.engine, self.runner
        super().close()

    def score(self, groups: Sequence[Group], log: Log) -> list[float | None]:
        return self._compare(groups, log) if self.config.mode == "pairwise" else self._rate(groups, log)

    def _ask(self, questions: Sequence[Example]) -> list[str]:
        """Greedily, and each distinct question once. One that is too long gets an empty answer."""
        keys = [(self.encoder.render(question), tuple(map(id, question.media))) for question in questions]
        distinct, answers = list(dict(zip(keys, questions, strict=True)).items()), {}
        with self.engine.awake(self.runner):
            for start in range(0, len(distinct), _AT_ONCE):
                prompts = {key: self.encoder.prompt(key[0], q.media) for key, q in distinct[start : start + _AT_ONCE]}
                requests = {k: Request(p, [(0,)], 0) for k, p in prompts.items() if len(p.ids) <= (self.limit or 2**62)}
                for key, (rollout,) in zip(requests, self.engine.generate(list(requests.values())), strict=True):
                    answers[key] = self.encoder.chat.text(rollout.ids, key[0])
        return [answers.get(key, "") for key in keys]

    def _rate(self, groups: Sequence[Group], log: Log) -> list[float | None]:
        (low, high), instruction = self.config.scale, self.config.instruction
        questions = [
            rubric(self.encoder, group.example, reply_of(rollout), instruction, (low, high))
            for group in groups
            for rollout in group.rollouts
            if group.example
        ]
        scores: list[float | None] = []
        for rollout, answer in zip(rollouts_of(groups), self._ask(questions), strict=True):
            number = _SCORE.fullmatch(concluded_answer(answer).strip("* "))
            number = None if number and number[2] and float(number[2]) != high else number
            scores.append(
                (float(number[1]) - low) / (high - low) if number and low <= float(number[1]) <= high else None
            )
            rollout.extras["judge"] = answer
            log("failures", scores[-1] is None)
        return scores

    def _compare(self, groups: Sequence[Group], log: Log) -> list[float | None]:
        """A sample's score is its share of wins. A match counts only if both of its orders give a verdict."""
        instruction = self.config.instruction or self.encoder.config.instruction
        matches, questions = [], []
        for group in groups:
            assert group.example is not None
            for first, second in _matches(len(group.rollouts), self.config.opponents):
                pair = group.rollouts[first], group.rollouts[second]
                replies = [reply_of(rollout) for rollout in pair]
                matches.append((pair, replies[0] == replies[1]))
                orders = () if matches[-1][1] else (replies, replies[::-1])
                questions += [comparison(self.encoder, group.example, order, instruction) for order in orders]
        verdicts = iter([read_verdict(answer) for answer in self._ask(questions)])
        wins: dict[Any, list[float]] = {rollout: [] for rollout in rollouts_of(groups)}
        for pair, equal in matches:
            forward, backward = (0.5, 0.5) if equal else (next(verdicts), next(verdicts))
            for verdict in () if equal else (forward, backward):
                log("failures", verdict is None)
            if forward is None or backward is None:
                continue
            if not equal:
                log("position_bias", forward + backward - 1)  # 1 if the first place always wins, -1 if the second
            wins[pair[0]].append((forward + 1 - backward) / 2)
            wins[pair[1]].append((backward + 1 - forward) / 2)
        return [fmean(own) if own else None for own in wins.values()]


def _matches(size: int, opponents: int | None) -> list[tuple[int, int]]:
    """Round a ring, so that all samples have equally many."""
    return [
        (a, b) for a, b in itertools.combinations(range(size), 2) if min(b - a, size - b + a) <= (opponents or size)
    ]
