"""The trainers that compare the two sides of a pair: a scalar reward model, and DPO."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from functools import partial
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightrft_like.algorithms.preferences import (
    TIE,
    agreement,
    bradley_terry,
    chosen_and_rejected,
    dpo_loss,
    winners_lead,
)
from lightrft_like.config.user_functions import UserFunction
from lightrft_like.data.types import Group
from lightrft_like.data.validation import ValidatedRows
from lightrft_like.errors import UserError
from lightrft_like.experience.dispatcher import Dispatcher
from lightrft_like.experience.logged import LoggedMeans, logged_means
from lightrft_like.models.batching import response_input_ids
from lightrft_like.models.loading import ModelLoader
from lightrft_like.runs.files import Record
from lightrft_like.strategies import Runner
from lightrft_like.trainers.job import Job
from lightrft_like.trainers.offline import OfflineTrainer, Sums, mean_of

_NO_LABEL = -1


class PairBatch(NamedTuple):
    """What a forward pass makes of a micro-batch of pairs."""

    scores: Tensor  # [pairs, 2, heads]
    labels: Tensor  # [pairs, heads]
    losses: Tensor  # [pairs, heads]


class PairTrainer(OfflineTrainer):
    """The loss is summed over the heads, and for each it is the mean over the pairs that have its label."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.heads = job.config.reward_model.heads  # DPO has the default one, "preference"

    def check_data(self, role: str, validated: ValidatedRows) -> None:
        missing = [head for head in self.heads if head not in validated.labels]
        if missing:
            raise UserError(
                f"reward_model.heads: data.{role} has no label '{missing[0]}', only {sorted(validated.labels)}"
            )

    @abstractmethod
    def forward(self, dispatcher: Dispatcher, groups: list[Group]) -> Iterator[PairBatch]:
        """Score this rank's micro-batches, one at a time."""

    def forward_backward(self, dispatcher: Dispatcher, groups: list[Group]) -> Sums:
        pairs_per_head = [max(1, sum(head in pair.labels for pair in groups)) for head in self.heads]
        sums: Counter[str] = Counter()
        for batch in self.forward(dispatcher, groups):
            has_label = batch.labels != _NO_LABEL
            has_winner = has_label & (batch.labels != TIE)
            losses = batch.losses * has_label
            if torch.is_grad_enabled():
                self.learners["actor"].backward((losses / batch.scores.new_tensor(pairs_per_head)).sum())
            per_pair = {
                "loss": losses,
                "pairs": has_label,
                "decided": has_winner,
                "lead": winners_lead(batch.scores, batch.labels) * has_winner,
                "right": agreement(batch.scores, batch.labels) * has_winner,
            }
            for name, values in per_pair.items():
                for head, total in zip(self.heads, values.sum(0).tolist(), strict=True):
                    sums[f"{name}/{head}"] += total
        return dispatcher.sum(dict(sums)) | {"tokens": _input_tokens(groups)}

    def metrics(self, sums: Sums) -> Record:
        losses = self._means_by_head(sums, "loss", "pairs")
        accuracies = self._means_by_head(sums, "right", "decided")
        leads = self._means_by_head(sums, "lead", "decided")
        record = {
            "loss": sum(losses.values()) if losses else None,
            "accuracy": fmean(accuracies.values()) if accuracies else None,
            "lead": fmean(leads.values()) if leads else None,
        }
        if len(self.heads) > 1:
            record |= {f"accuracy/{head}": accuracy for head, accuracy in accuracies.items()}
        return record

    def checkpoint_metric(self, evaluation: Record) -> float | None:
        return evaluation["eval/accuracy"]

    def _labels(self, pairs: list[Group], like: Tensor) -> Tensor:
        """[pairs, heads], with the type and the device of `like`."""
        labels = [[pair.labels.get(head, _NO_LABEL) for head in self.heads] for pair in pairs]
        return like.new_tensor(labels).view(len(pairs), len(self.heads))  # a filler batch has no pairs

    def _means_by_head(self, sums: Sums, name: str, count: str) -> dict[str, float]:
        means = {head: mean_of(sums, f"{name}/{head}", f"{count}/{head}") for head in self.heads}
        return {head: mean for head, mean in means.items() if mean is not None}


class RewardTrainer(PairTrainer):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.config = job.config.reward_model

    def load_actor(self, models: ModelLoader) -> nn.Module:
        return models.scalar(self.config, self.job.strategy.dtype)

    def forward(self, dispatcher: Dispatcher, groups: list[Group]) -> Iterator[PairBatch]:
        model = self.learners["actor"]
        for pairs, scores in dispatcher.pair_values(model, groups, model, per_token=False):
            labels = self._labels(pairs, scores)
            margins = scores.new_tensor([self.config.margin + pair.margin for pair in pairs])[:, None]
            yield PairBatch(scores, labels, bradley_terry(scores, labels, margins, self.config.centring))


class DpoTrainer(PairTrainer):
    """A side's score is its implicit reward: beta times the sum of log(policy / reference)."""

    reference: Runner

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.config = job.config.dpo
        self._user_loss = self.config.user_loss()
        self._logged = LoggedMeans("dpo.loss")

    def load(self, models: ModelLoader) -> None:
        super().load(models)
        self.reference = self.load_reference(models)

    def forward(self, dispatcher: Dispatcher, groups: list[Group]) -> Iterator[PairBatch]:
        # Both models get the same micro-batches, so that rounding cancels and the first scores are exactly 0.
        with torch.no_grad(), self.reference.active():
            reference_batches = [logprobs for _, logprobs in _summed_logprobs(self.reference, dispatcher, groups)]
        policy_batches = _summed_logprobs(self.learners["actor"], dispatcher, groups)
        for (pairs, logprobs), reference_logprobs in zip(policy_batches, reference_batches, strict=True):
            scores = self.config.beta * (logprobs - reference_logprobs)[..., None]
            labels = self._labels(pairs, scores)
            lengths = scores.new_tensor([[side.num_trained_tokens for side in pair.rollouts] for pair in pairs]).view(
                -1, 2, 1
            )
            if self._user_loss is None:
                losses = dpo_loss(scores / self.config.beta, lengths, labels, self.config)
            elif pairs:
                losses = self._user_losses(self._user_loss, logprobs, reference_logprobs, lengths[..., 0], labels)
            else:  # a filler batch only keeps this rank in step with the others' backward passes
                losses = scores[:, 0]
            yield PairBatch(scores, labels, losses)

    def forward_backward(self, dispatcher: Dispatcher, groups: list[Group]) -> Sums:
        sums = dict(super().forward_backward(dispatcher, groups))
        if self._user_loss:
            sums |= dispatcher.sum(self._logged.take())
        return sums

    def metrics(self, sums: Sums) -> Record:
        return super().metrics(sums) | {f"logged/{name}": mean for name, mean in logged_means(dict(sums)).items()}

    def _user_losses(
        self, function: UserFunction, logprobs: Tensor, reference_logprobs: Tensor, lengths: Tensor, labels: Tensor
    ) -> Tensor:
        """From [pairs, 2] in the order of the data's sides, and the labels, to [pairs, 1]."""
        chosen, rejected = chosen_and_rejected(logprobs, labels)
        reference_chosen, reference_rejected = chosen_and_rejected(reference_logprobs, labels)
        chosen_lengths, rejected_lengths = chosen_and_rejected(lengths, labels)
        losses = function(
            chosen_logprobs=chosen,
            rejected_logprobs=rejected,
            reference_chosen_logprobs=reference_chosen,
            reference_rejected_logprobs=reference_rejected,
            chosen_lengths=chosen_lengths,
            rejected_lengths=rejected_lengths,
            beta=self.config.beta,
            log_metric=partial(self._logged.add, weight=len(chosen)),  # a single number is taken as the batch's mean
        )
        if not (isinstance(losses, Tensor) and losses.shape == chosen.shape):
            raise UserError("dpo.loss must return a tensor with one loss per pair; the trainer takes their mean")
        if logprobs.requires_grad and not losses.requires_grad:
            raise UserError("dpo.loss has no gradient; compute it from `chosen_logprobs` or `rejected_logprobs`")
        return losses[:, None]


def _summed_logprobs(
    model: Runner, dispatcher: Dispatcher, groups: list[Group]
) -> Iterator[tuple[list[Group], Tensor]]:
    """Each micro-batch's pairs, and the log-probs of their replies, [pairs, 2]."""
    return dispatcher.pair_values(model, groups, lambda batch: model(batch)[0], per_token=True)


def _input_tokens(pairs: list[Group]) -> int:
    """Of both sides, each with its prompt."""
    tokens = 0
    for pair in pairs:
        for side in pair.rollouts:
            tokens += len((side.context or pair.prompt).ids) + len(response_input_ids(side))
    return tokens
