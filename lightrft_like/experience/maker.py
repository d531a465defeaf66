"""The experience maker: it generates responses to prompts, and has the rewards score them."""

from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from lightrft_like.config import RolloutConfig
from lightrft_like.data.chat import ChatFormat
from lightrft_like.data.types import Group
from lightrft_like.distributed import World, stopping
from lightrft_like.engines.base import Engine, Request
from lightrft_like.experience.episodes import EpisodeRunner
from lightrft_like.rewards.scorer import Scorer
from lightrft_like.strategies import Runner

Logged = dict[str, list[float]]  # the values that users' functions passed to `log_metric`, by name
Phase = Callable[[str], AbstractContextManager[object]]  # times the part of a step that has this name

# Training and evaluation draw from separate streams of seeds.
_TRAINING = 1
_EVALUATION = 2


class ExperienceMaker:
    """It fills in the `rollouts` of this rank's groups. All ranks call it together, even those without a group."""

    def __init__(
        self,
        config: RolloutConfig,
        engine: Engine,
        chat: ChatFormat,
        seed: int,
        world: World,
        scorer: Scorer | None = None,
        episodes: EpisodeRunner | None = None,
        phase: Phase = nullcontext,
    ) -> None:
        """Without a `scorer` it only generates. With `episodes`, a response may have several turns."""
        self.config = config
        self.engine = engine
        self.chat = chat
        self.seed = seed
        self.world = world
        self.scorer = scorer or Scorer([])
        self.episodes = episodes
        self.phase = phase
        self.on_finished: Callable[[int], None] = lambda groups: None  # told how many more groups are complete

    def start(self, actor: Runner) -> None:
        """Call it once all models are loaded, since the engine sizes its KV cache by the memory that is left."""
        self.actor = actor
        self.engine.start()

    def close(self) -> None:
        self.engine.close()
        self.scorer.close()

    def make(self, groups: Sequence[Group], step: int, last_step: int) -> Logged:
        """Generate and score `group_size` responses to each prompt, with the actor's current weights."""
        self._generate(partial(self.sample, groups, step))
        return self._score(groups, step, last_step)

    def make_for_eval(self, groups: Sequence[Group], count: int = 1, step: int = 0, last_step: int = 0) -> Logged:
        """Generate and score `count` responses to each prompt, at the temperature for evaluation."""
        self._generate(partial(self.sample_for_eval, groups, count))
        return self._score(groups, step, last_step)

    def sample(self, groups: Sequence[Group], step: int) -> None:
        """The engine must be awake. A sample's seed depends on its place in the step, and not on the rank."""
        config = self.config
        hot_start = config.first_token_temperature is not None
        requests = []
        for group in groups:
            group.step = step
            seeds = [(self.seed, _TRAINING, step, group.slot, member) for member in range(config.group_size)]
            requests.append(Request(group.prompt, seeds, config.temperature, hot_start=hot_start, trains=True))
        self._run_requests(groups, requests)

    def sample_for_eval(self, groups: Sequence[Group], count: int = 1) -> None:
        """The engine must be awake. A row always has the same seeds, so two evaluations differ only by the model."""
        requests = []
        for group in groups:
            seeds = [(self.seed, _EVALUATION, group.row, member) for member in range(count)]
            requests.append(Request(group.prompt, seeds, self.config.eval_temperature))
        self._run_requests(groups, requests)

    def _generate(self, sample: Callable[[], None]) -> None:
        """Give the engine the actor's weights, and run `sample`. A signal abandons it."""
        with self.phase("sample"), self.engine.awake(self.actor):
            if self.engine.interruptible:
                self.world.unless_stopped(sample)
            else:
                self.world.unless_stopped(partial(self._sample_with_other_ranks, sample), at_once=False)

    def _sample_with_other_ranks(self, sample: Callable[[], None]) -> None:
        """Ranks that share an engine wait for each other in `collect`, so one that fails has to tell them there."""
        try:
            sample()
        except Exception:
            self.world.stop.request()
            # After the request to stop, `collect` raises Abandoned on all of these ranks.
            wait([stopping.in_thread(self.engine.collect)], stopping.WAIT_FOR_PEERS_SECONDS)
            raise
        self.engine.collect()  # another rank may have failed after its last sample, and be waiting here

    def _score(self, groups: Sequence[Group], step: int, last_step: int) -> Logged:
        with self.phase("reward"):
            return self.world.unless_stopped(partial(self.scorer.score, groups, step, last_step))

    def _run_requests(self, groups: Sequence[Group], requests: Sequence[Request]) -> None:
        if self.episodes:
            self.episodes.run(self.engine, groups, requests)
            self.on_finished(len(groups))
            return
        group_of = dict(zip(requests, groups, strict=True))
        self.engine.submit(requests)
        while (finished := self.engine.collect()) is not None:
            for request, rollouts in finished.items():
                group_of[request].rollouts = rollouts
                for rollout in rollouts:
                    rollout.text = self.chat.text(rollout.ids, request.prompt.text, self.config.stop)
            self.on_finished(len(finished))
