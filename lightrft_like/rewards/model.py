"""The `model` reward: one of our scalar models, or any sequence classifier, with its own tokenizer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lightrft_like.config import MediaConfig
from lightrft_like.data.chat.reasoning import OPEN
from lightrft_like.data.encoding.pairs import pair_samples, with_candidate
from lightrft_like.data.layouts.messages import text_of
from lightrft_like.data.pretrained import loading
from lightrft_like.data.types import Example, Group, Message, Rollout
from lightrft_like.distributed import World
from lightrft_like.errors import UserError, suggestion
from lightrft_like.models.batching import rollouts_of
from lightrft_like.models.loading import ModelLoader
from lightrft_like.models.probe import media_samples
from lightrft_like.models.scalar import stored_settings
from lightrft_like.rewards.base import LocalReward, Log, reply_of


def is_scalar(config: Any) -> bool:
    return bool(stored_settings(config)) or (config.architectures or [""])[0].endswith("ForSequenceClassification")


class ModelReward(LocalReward):
    @cached_property
    def outputs(self) -> list[int]:
        """Those that add up to the reward."""
        config, head = self.pretrained.config, self.config.head
        names, ours = list(config.id2label.values()), stored_settings(config)
        if not is_scalar(config):
            raise UserError(
                f"rewards: '{self.config.path}' is neither a trained reward model nor a sequence classifier"
            )
        if head is None and (ours or len(names) == 1):
            return list(range(len(names)))
        if head not in names:
            hint = suggestion(head or "", names)
            raise UserError(f"rewards: '{self.config.path}' has the outputs {names}; name one as `head`.{hint}")
        return [names.index(head)]

    def load(self, world: World, media: MediaConfig, tokenizer: Any) -> None:
        super().load(world, media, tokenizer)
        self.runner, self._strategy, _ = None, self.strategy(world), self.outputs
        self.limit = min(self.pretrained.context or 2**62, self.pretrained.tokenizer.model_max_length)
        if settings := stored_settings(self.pretrained.config):
            if self.config.text_pair:
                raise UserError("rewards: text_pair has no effect on a model that `reward` has trained")
            self.limit = self.pretrained.context or 2**62
            loader = ModelLoader(self.model_config, self.pretrained, media_samples(self.encoder), world)
            self.runner = self._strategy.frozen(loader.scalar(settings))
            return
        with loading(self.pretrained.key, self.pretrained.path):
            self.classifier = transformers.AutoModelForSequenceClassification.from_pretrained(
                self.config.path, dtype=self._strategy.dtype, trust_remote_code=self.config.trust_remote_code
            ).eval()

    def close(self) -> None:
        self.runner = self.classifier = None
        super().close()

    def score(self, groups: Sequence[Group], log: Log) -> list[float | None]:
        """Equal responses to a prompt are scored once. One that does not fit the model stays unscored."""
        distinct = [{repr(reply_of(r)): reply_of(r) for r in group.rollouts} for group in groups]
        sides = [
            [self._side(group, reply) for reply in own.values()] for group, own in zip(groups, distinct, strict=True)
        ]
        made = [Group(*pair_samples(self.encoder, own, scalar=True)) for own in sides if self.runner]
        outputs = iter(self.outputs_for(sides, made))
        scores: list[float | None] = []
        for group, own in zip(groups, distinct, strict=True):
            values = {key: None if (row := next(outputs)) is None else row[self.outputs].sum().item() for key in own}
            scores += [values[repr(reply_of(rollout))] for rollout in group.rollouts]
        for score in scores:
            log("too_long", score is None)
        return scores

    @torch.no_grad()
    def outputs_for(self, sides: Sequence[Sequence[Example]], groups: Sequence[Group]) -> list[Tensor | None]:
        """All outputs for each side. Our own models read `groups`, which hold the sides' tokens."""
        return self._ours(groups) if self.runner else self._classified([side for own in sides for side in own])

    def _side(self, group: Group, reply: list[Message]) -> Example:
        """The conversation in the form that this model takes, which need not be the policy's."""
        encoder, prompt = self.encoder, group.example
        assert prompt is not None
        if not self.config.with_prompt:
            prompt = Example([], [], "", {})
        messages = [self._turn(message) for message in prompt.messages]
        plain = not (encoder.has_template and messages) or prompt.plain
        prompt = replace(prompt, messages=messages, plain=plain, tools=None, template_kwargs={})
        if not reply and prompt.media and encoder.config.instruction:  # generated media is scored as in training
            turn = messages[-1] | {"content": _without_last_media(messages[-1]["content"])}
            shorter = replace(prompt, messages=[*messages[:-1], turn], media=prompt.media[:-1])
            return with_candidate(encoder, shorter, prompt.media[-1])
        reply = [turn | {"content": encoder.inert(text_of(turn["content"]))} for turn in reply]
        if prompt.prefilled and reply:
            begun, rest = text_of(messages.pop()["content"]), reply[0]["content"]
            # A response repeats the tag of reasoning that its prompt began.
            rest = rest.removeprefix(OPEN) if begun.lstrip().startswith(OPEN) else rest
            reply = [reply[0] | {"content": begun + rest}, *reply[1:]]
        return with_candidate(encoder, prompt, reply)

    def _turn(self, message: Message) -> Message:
        content = message["content"]
        if self.pretrained.multimodal and not isinstance(content, str):
            return message
        return message | self.encoder.message(message["role"], text_of(content))

    def _ours(self, groups: Sequence[Group]) -> list[Tensor | None]:
        assert self.runner is not None
        fitting = [
            replace(
                g, rollouts=[r for r in g.rollouts if len((r.context or g.prompt).ids) + len(r.ids) <= self.limit + 1]
            )
            for g in groups
        ]
        packer, outputs = self.runner.module.backbone.packer, dict[Rollout, Tensor]()
        budget = self._strategy.token_budget(max(packer.prompt_cost(group.prompt) for group in groups))
        with self.runner.active():
            for batch in packer.pack(fitting, budget):
                outputs.update(zip(rollouts_of(batch), self.runner(batch).cpu(), strict=True))
        return [outputs.get(rollout) for rollout in rollouts_of(groups)]

    def _classified(self, sides: list[Example]) -> list[Tensor | None]:
        device, outputs = self.world.device, dict[int, Tensor]()
        encoded, pad = list(map(self._encoded, sides)), self.classifier.config.get_text_config().pad_token_id
        self.classifier.to(device)
        for members in self._batches([own["input_ids"] for own in encoded], alone=pad is None):
            inputs = {
                name: pad_sequence(
                    [torch.tensor(encoded[i][name]) for i in members], True, (pad or 0) * (name == "input_ids")
                ).to(device)
                for name in encoded[members[0]]
            }
            outputs.update(zip(members, self.classifier(**inputs).logits.float().cpu(), strict=True))
        if self.rests:
            self.classifier.cpu()
        return [outputs.get(index) for index in range(len(sides))]

    def _encoded(self, side: Example) -> dict[str, list[int]]:
        """As TRL encodes it for a classifier, unless the classifier takes a pair of texts."""
        encoder = self.encoder
        if self.config.text_pair:
            *prompt, reply = map(encoder.content, side.messages)
            types = getattr(self.classifier.config, "type_vocab_size", 0) > 1
            return dict(encoder.tokenizer("\n".join(prompt), reply, return_token_type_ids=types, verbose=False))
        if encoder.is_chat(side):
            ids = encoder.tokenize(encoder.transcript(side))
        else:
            ids = encoder.tokenizer(encoder.render(side), verbose=False)["input_ids"]
        return {"input_ids": ids, "attention_mask": [1] * len(ids)}

    def _batches(self, ids: list[list[int]], alone: bool) -> Iterator[list[int]]:
        """Longest first, so that there is little padding."""
        order = sorted((i for i in range(len(ids)) if 0 < len(ids[i]) <= self.limit), key=lambda i: -len(ids[i]))
        while order:
            count = 1 if alone else max(1, self._strategy.token_budget(0) // len(ids[order[0]]))
            yield order[:count]
            order = order[count:]


def _without_last_media(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    last = max((index for index, part in enumerate(parts) if part["type"] != "text"), default=None)
    return [part for index, part in enumerate(parts) if index != last]
