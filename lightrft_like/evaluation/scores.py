"""Evaluating a scalar reward model: whether it gives the preferred side of a pair the higher score."""

from lightrft_like.config.inference import EvalConfig
from lightrft_like.config.rewards import ModelRewardConfig
from lightrft_like.data.dataset import Dataset
from lightrft_like.data.types import Group
from lightrft_like.data.validation import ValidatedRows
from lightrft_like.distributed import World
from lightrft_like.errors import UserError
from lightrft_like.evaluation.base import Evaluator, RowLines, estimate
from lightrft_like.rewards.model import ModelReward
from lightrft_like.runs.files import Record

_UNUSED_SETTINGS = (
    "rewards",
    "rollout.",
    "eval.instruction",
    "eval.reward",
    "eval.threshold",
    "data.judge",
    "model.adapter",
    "model.load_in_4bit",
)


class ScoreEvaluator(Evaluator):
    """It runs the model as the `model` reward does in training."""

    def __init__(self, config: EvalConfig, dataset: Dataset, world: World) -> None:
        super().__init__(config, dataset, world)
        config.refuse_changed(_UNUSED_SETTINGS, "on a scalar reward model")
        options = config.eval.model_dump(include={"head", "text_pair"})
        self.model = ModelReward(
            ModelRewardConfig(name="model", path=config.model.path, precision=config.model.precision, **options)
        )
        # The `model` section can say more than an entry of `rewards`, such as which chat template to use.
        self.model.model_config = config.model
        self.model.pretrained = self.pretrained
        self.model.offload = False
        self.model.max_tokens_per_batch = config.strategy.max_tokens_per_batch
        self.labelled_heads: dict[str, int] = {}  # the heads for which the data has labels, with their indices

    def load(self, validated: ValidatedRows) -> None:
        self.model.load(self.world, self.config.data.media, None)
        heads = list(self.pretrained.config.id2label.values())
        if len(heads) > 1:
            self.labelled_heads = {name: index for index, name in enumerate(heads) if name in validated.labels}
        if not (self.labelled_heads or "preference" in validated.labels):
            raise UserError(f"data.eval has the labels {sorted(validated.labels)}, and the model has the heads {heads}")

    def close(self) -> None:
        self.model.close()

    def measure(self, groups: list[Group]) -> list[RowLines]:
        with self.timer.phase("reward"):
            outputs = self.model.outputs_for([group.example.sides for group in groups if group.example], groups)
        self.on_finished(len(groups))
        heads_of = {"reward": self.model.reward_heads} | {name: [i] for name, i in self.labelled_heads.items()}
        rows = []
        for group, first, second in zip(groups, outputs[::2], outputs[1::2], strict=True):
            scores = {
                name: [None if side is None else side[heads].sum().item() for side in (first, second)]
                for name, heads in heads_of.items()
            }
            rows.append([{"row": group.row, "labels": group.labels, "scores": scores}])
        return rows

    def summary(self, rows: list[RowLines]) -> Record:
        lines = [line for (line,) in rows]
        summary: Record = {"pairs": len(lines), "ties": sum(line["labels"].get("preference") == 0.5 for line in lines)}
        summary |= estimate("accuracy", _agreements(lines, "reward", "preference"))
        for head in self.labelled_heads:
            summary |= estimate(f"accuracy/{head}", _agreements(lines, head, head))
        rewards = [line["scores"]["reward"] for line in lines]
        summary["equal_scores"] = sum(first is not None and first == second for first, second in rewards)
        summary["unscored"] = sum(None in pair for pair in rewards)
        return summary


def _agreements(lines: list[Record], score: str, aspect: str) -> list[float]:
    """For each pair that has a winner in this aspect: 1 if the scores pick it, and 0.5 if they are equal."""
    agreements = []
    for line in lines:
        label = line["labels"].get(aspect)  # 1 if the first side wins
        if label not in (0, 1):
            continue
        first, second = line["scores"][score]
        if first is None or second is None:  # too long for the model
            agreements.append(0.0)
        elif first == second:
            agreements.append(0.5)
        else:
            agreements.append(float((first > second) == label))
    return agreements
