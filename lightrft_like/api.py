"""The Python entry points. The trainers, and torch with them, are imported once the input has passed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lightrft_like.config import ConfigLike, load_config
from lightrft_like.rewards.loading import RewardLike, resolve

if TYPE_CHECKING:
    from lightrft_like.trainers.setup import Result


def train(
    config: ConfigLike,
    rewards: RewardLike | Sequence[RewardLike] | None = None,
    data: Any = None,
    eval_data: Any = None,
) -> "Result":
    """Run online RL, or resume it.

    `rewards` replaces the configuration's list; an entry is a function, a name, or {"name": ..., "weight": ...}.
    `data` and `eval_data` replace its sources; each is a list of rows, a `datasets` object or a path.
    """
    settings = load_config(config)
    functions = resolve(settings.rewards if rewards is None else rewards)
    settings = settings.model_copy(update={"rewards": tuple(reward.config for reward in functions)})
    settings.check_for("train")

    from lightrft_like.trainers.ppo import OnlineTrainer
    from lightrft_like.trainers.setup import run

    return run(lambda job: OnlineTrainer(job, functions), settings, data, eval_data, supervised=False)


def sft(config: ConfigLike, data: Any = None, eval_data: Any = None) -> "Result":
    """Run supervised fine-tuning, or resume it. The arguments are those of `train`."""
    settings = load_config(config)
    settings.check_for("sft")

    from lightrft_like.trainers.setup import run
    from lightrft_like.trainers.sft import SupervisedTrainer

    return run(SupervisedTrainer, settings, data, eval_data, supervised=True)
