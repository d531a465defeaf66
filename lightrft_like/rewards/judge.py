"""The `judge` reward: a language model that compares a group's samples, or scores each by a rubric."""

import itertools
import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from lightrft_like.answers import concluded_answer, read_verdict
from lightrft_like.config import MediaConfig, RolloutConfig
from lightrft_like.config.rewards import JudgeConfig
from lightrft_like.data.encoding.judging import comparison, rubric
from lightrft_like.data.types import Example, Group, Message, Rollout, RowError
from lightrft_like.distributed import World
from lightrft_like.engines.base import Request
from lightrft_like.engines.generator import Generator
from lightrft_like.errors import UserError
from lightrft_like.models.batching import rollouts_of
from lightrft_like.models.probe import media_samples
from lightrft_like.rewards.base import LocalReward, LogMetric, reply_of

# "7", "Score: 7" or "7/10"
_RATING = re.compile(r"(?:score:?)?\s*(?P<value>-?\d+(?:\.\d+)?)\s*(?:/\s*(?P<out_of>\d+))?\.?", re.IGNORECASE)
_QUESTIONS_AT_ONCE = 128  # bounds the media in memory
_QuestionKey = tuple[str, tuple[int, ...]]  # its rendered text, and the identities of its media


class Judge(LocalReward):
    config: JudgeConfig
    generator: Generator | None = None

    def load(self, world: World, media: MediaConfig, tokenizer: Any) -> None:
        super().load(world, media, tokenizer)
        context = self.pretrained.context
        self.prompt_limit = None if context is None else context - self.config.max_new_tokens
        if self.prompt_limit is not None and self.prompt_limit <= 0:
            raise UserError(f"rewards: the judge's max_new_tokens leaves no room in its context of {context}")
        settings = RolloutConfig(engine=self.config.engine, max_new_tokens=self.config.max_new_tokens)
        # Each rank's engine works by itself, since a rank may have nothing to be judged.
        strategy = self.make_strategy(World(device=world.device))
        self.generator = Generator(self.model_config, settings, self.pretrained, strategy, self.prompt_limit)
        self.generator.start(world, media_samples(self.encoder))

    def close(self) -> None:
        if self.generator:
            self.generator.close()
            self.generator = None
        super().close()

    def render(self, example: Example, reply: list[Message]) -> str:
        replies = [reply, reply] if self.config.is_pairwise else [reply]
        return self.encoder.render(self._question(example, replies))

    def score(self, groups: Sequence[Group], log_metric: LogMetric) -> list[float | None]:
        if self.config.is_pairwise:
            return self._win_rates(groups, log_metric)
        return self._ratings(groups, log_metric)

    def _question(self, example: Example | None, replies: Sequence[list[Message]]) -> Example:
        """A request to rate one reply, or to compare two."""
        assert example is not None
        if len(replies) == 1:
            return rubric(self.encoder, example, replies[0], self.config.instruction, self.config.scale)
        return comparison(self.encoder, example, replies, self.config.instruction or self.encoder.config.instruction)

    def _ask(self, questions: Sequence[Example]) -> list[str]:
        """The judge's greedy answers. One that it cannot read, or that is too long, gets an empty answer."""
        assert self.generator is not None
        keys = [self._key(question) for question in questions]
        distinct = [(key, question) for key, question in dict(zip(keys, questions, strict=True)).items() if key]
        answers: dict[_QuestionKey | None, str] = {}
        with self.generator.awake():
            for start in range(0, len(distinct), _QUESTIONS_AT_ONCE):
                requests = {}
                for key, question in distinct[start : start + _QUESTIONS_AT_ONCE]:
                    prompt = self.encoder.prompt(key[0], question.media)
                    if self.prompt_limit is None or len(prompt.ids) <= self.prompt_limit:
                        requests[key] = Request(prompt, seeds=[(0,)], temperature=0)
                samples = self.generator.generate(list(requests.values()))
                answers.update((key, sample.text) for key, sample in zip(requests, samples, strict=True))
        return [answers.get(key, "") for key in keys]

    def _key(self, question: Example) -> _QuestionKey | None:
        try:
            return self.encoder.render(question), tuple(map(id, question.media))
        except RowError as error:
            self.warn_of_refusal(error)
            return None

    def _ratings(self, groups: Sequence[Group], log_metric: LogMetric) -> list[float | None]:
        questions = [
            self._question(group.example, [reply_of(rollout)]) for group in groups for rollout in group.rollouts
        ]
        scores = []
        for rollout, answer in zip(rollouts_of(groups), self._ask(questions), strict=True):
            score = _read_rating(answer, *self.config.scale)
            scores.append(score)
            rollout.extras["judge"] = answer
            log_metric("failures", score is None)
        return scores

    def _win_rates(self, groups: Sequence[Group], log_metric: LogMetric) -> list[float | None]:
        """A sample's score is its share of wins. A match counts only if both of its orders give a verdict."""
        results: dict[Rollout, list[float]] = {rollout: [] for rollout in rollouts_of(groups)}
        matches = []
        questions = []
        for group in groups:
            for first, second in _pairings(group.rollouts, self.config.opponents):
                replies = [reply_of(first), reply_of(second)]
                if replies[0] == replies[1]:  # a tie, for which no judge is needed
                    results[first].append(0.5)
                    results[second].append(0.5)
                else:
                    matches.append((first, second))
                    questions += [self._question(group.example, replies), self._question(group.example, replies[::-1])]

        # A verdict is 1 if the reply that was shown first wins.
        verdicts = [read_verdict(answer) for answer in self._ask(questions)]
        for (first, second), forward, backward in zip(matches, verdicts[::2], verdicts[1::2], strict=True):
            log_metric("failures", forward is None)
            log_metric("failures", backward is None)
            if forward is None or backward is None:
                continue
            log_metric("position_bias", forward + backward - 1)  # 1 if the first place always wins, -1 if the second
            results[first].append((forward + 1 - backward) / 2)
            results[second].append((backward + 1 - forward) / 2)
        return [fmean(wins) if wins else None for wins in results.values()]


def _read_rating(answer: str, low: float, high: float) -> float | None:
    """The judge's number, scaled to run from 0 to 1. None if it gave none on this scale."""
    rating = _RATING.fullmatch(concluded_answer(answer).strip("* "))
    if rating is None or (rating["out_of"] and float(rating["out_of"]) != high):
        return None
    value = float(rating["value"])
    return (value - low) / (high - low) if low <= value <= high else None


def _pairings(rollouts: Sequence[Rollout], opponents: int | None) -> list[tuple[Rollout, Rollout]]:
    """The samples stand in a ring and meet their nearest neighbours, so that all have equally many matches."""
    size = len(rollouts)
    pairs = []
    for first, second in itertools.combinations(range(size), 2):
        distance = min(second - first, size - (second - first))
        if opponents is None or distance <= opponents:
            pairs.append((rollouts[first], rollouts[second]))
    return pairs
