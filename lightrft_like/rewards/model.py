"""The `model` reward: one of our scalar models, or any sequence classifier, with its own tokenizer."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lightrft_like.config import MediaConfig
from lightrft_like.config.rewards import ModelRewardConfig
from lightrft_like.data.chat.reasoning import OPEN
from lightrft_like.data.encoding.pairs import pair_samples, with_candidate
from lightrft_like.data.layouts.messages import text_of
from lightrft_like.data.pretrained import loading
from lightrft_like.data.types import Example, Group, Message, Rollout, RowError
from lightrft_like.distributed import World
from lightrft_like.errors import UserError, suggestion
from lightrft_like.models.batching import rollouts_of
from lightrft_like.models.loading import ModelLoader
from lightrft_like.models.probe import media_samples
from lightrft_like.models.scalar import stored_settings
from lightrft_like.rewards.base import LocalReward, LogMetric, reply_of
from lightrft_like.strategies import Runner


def is_scalar(config: Any) -> bool:
    """Whether a model with this transformers configuration gives scores instead of text."""
    architecture = (config.architectures or [""])[0]
    return bool(stored_settings(config)) or architecture.endswith("ForSequenceClassification")


class ModelReward(LocalReward):
    config: ModelRewardConfig
    # After `load`, one of the two is set.
    scalar_model: Runner | None = None  # a result of `reward`, which computes a group's prompt once
    classifier: Any = None  # transformers' own model

    @cached_property
    def _trained_here(self) -> bool:
        return bool(stored_settings(self.pretrained.config))

    def load(self, world: World, media: MediaConfig, tokenizer: Any) -> None:
        super().load(world, media, tokenizer)
        pretrained = self.pretrained
        self.reward_heads = self._choose_heads()
        self.strategy = self.make_strategy(world)
        self.max_tokens = pretrained.context or sys.maxsize
        if settings := stored_settings(pretrained.config):
            if self.config.text_pair:
                raise UserError("rewards: text_pair has no effect on a model that `reward` has trained")
            loader = ModelLoader(self.model_config, pretrained, media_samples(self.encoder), world)
            self.scalar_model = self.strategy.frozen(loader.scalar(settings))
        else:
            self.max_tokens = min(self.max_tokens, pretrained.tokenizer.model_max_length)
            with loading(pretrained.key, pretrained.path):
                self.classifier = transformers.AutoModelForSequenceClassification.from_pretrained(
                    pretrained.path, dtype=self.strategy.dtype, trust_remote_code=self.config.trust_remote_code
                ).eval()

    def _choose_heads(self) -> list[int]:
        """The indices of the outputs that add up to the reward."""
        path, head = self.config.path, self.config.head
        if not is_scalar(self.pretrained.config):
            raise UserError(f"rewards: '{path}' is neither a trained reward model nor a sequence classifier")
        names = list(self.pretrained.config.id2label.values())
        if head is None and (self._trained_here or len(names) == 1):
            return list(range(len(names)))
        if head not in names:
            hint = suggestion(head or "", names)
            raise UserError(f"rewards: '{path}' has the outputs {names}; name one as `head`.{hint}")
        return [names.index(head)]

    def close(self) -> None:
        self.scalar_model = None
        self.classifier = None
        super().close()

    def check_row(self, example: Example) -> None:
        if not self.config.with_prompt:  # it is shown nothing of the row
            return
        try:
            super().check_row(example)
        except RowError as error:
            raise RowError(f"{error}; with_prompt: false shows it the response alone") from error

    def render(self, example: Example, reply: list[Message]) -> str:
        return self._text(self._conversation(example, reply))

    def score(self, groups: Sequence[Group], log_metric: LogMetric) -> list[float | None]:
        """Equal replies to a prompt are scored once. One that is too long, or unreadable, stays unscored."""
        distinct = [self._distinct_conversations(group) for group in groups]
        conversations = [list(by_reply.values()) for by_reply in distinct if by_reply]
        outputs = iter(self.outputs_for(conversations))
        scores: list[float | None] = []
        for group, by_reply in zip(groups, distinct, strict=True):
            output_of = {key: next(outputs) for key in by_reply}
            for rollout in group.rollouts:
                key = repr(reply_of(rollout))
                output = output_of.get(key)
                scores.append(None if output is None else output[self.reward_heads].sum().item())
                log_metric("too_long", output is None and key in output_of)
        return scores

    def _distinct_conversations(self, group: Group) -> dict[str, Example]:
        """By the `repr` of their reply. Those that the chat template refuses, as some do an empty one, are left out."""
        assert group.example is not None
        replies = {repr(reply): reply for reply in map(reply_of, group.rollouts)}
        conversations = {}
        for key, reply in replies.items():
            conversation = self._conversation(group.example, reply)
            try:
                self._text(conversation)
            except RowError as error:
                self.warn_of_refusal(error)
            else:
                conversations[key] = conversation
        return conversations

    @torch.no_grad()
    def outputs_for(
        self, conversations: Sequence[Sequence[Example]], tokenized: Sequence[Group] | None = None
    ) -> list[Tensor | None]:
        """[heads] for each conversation of each group, or None if it is too long.

        `tokenized` are the same groups as tokens, if the caller has them already.
        """
        if not conversations:
            return []
        if self.scalar_model is None:
            return self._run_classifier([conversation for group in conversations for conversation in group])
        if tokenized is None:
            tokenized = [Group(*pair_samples(self.encoder, group, scalar=True)) for group in conversations]
        return self._run_scalar_model(self.scalar_model, tokenized)

    def _conversation(self, example: Example, reply: list[Message]) -> Example:
        """The prompt and the reply in the form that this model takes, which need not be the policy's."""
        encoder = self.encoder
        if not self.config.with_prompt:
            example = Example([], [], "", {})
        messages = [self._adapted(message) for message in example.messages]
        plain = example.plain or not (encoder.has_template and messages)
        prompt = replace(example, messages=messages, plain=plain, tools=None, template_kwargs={})

        if not reply and prompt.media and encoder.config.instruction:
            # The last item of media is what was generated. It is shown with the instruction, as in training.
            last_turn = messages[-1] | {"content": _without_last_media(messages[-1]["content"])}
            request = replace(prompt, messages=[*messages[:-1], last_turn], media=prompt.media[:-1])
            return with_candidate(encoder, request, prompt.media[-1])

        reply = [turn | {"content": encoder.inert(text_of(turn["content"]))} for turn in reply]
        if prompt.prefilled and reply:  # the prompt's last message and the reply's first are one turn
            prefill = text_of(messages[-1]["content"])
            continuation = reply[0]["content"]
            if prefill.lstrip().startswith(OPEN):  # a response repeats the <think> with which its prompt began
                continuation = continuation.removeprefix(OPEN)
            prompt = replace(prompt, messages=messages[:-1])
            reply = [reply[0] | {"content": prefill + continuation}, *reply[1:]]
        return with_candidate(encoder, prompt, reply)

    def _adapted(self, message: Message) -> Message:
        """A multimodal template takes a list of parts, and any other a string."""
        content = message["content"]
        if self.pretrained.multimodal and not isinstance(content, str):
            return message
        return message | self.encoder.message(message["role"], text_of(content))

    def _text(self, conversation: Example) -> str:
        encoder = self.encoder
        if self.config.text_pair:  # no chat template is involved
            return "\n".join(map(encoder.content, conversation.messages))
        if self._trained_here or encoder.is_chat(conversation):
            return encoder.transcript(conversation)
        return encoder.render(conversation)

    def _run_scalar_model(self, model: Runner, groups: Sequence[Group]) -> list[Tensor | None]:
        def fits(group: Group, rollout: Rollout) -> bool:
            # The last id only marks where the score is read, and is no input.
            return len((rollout.context or group.prompt).ids) + len(rollout.ids) - 1 <= self.max_tokens

        fitting = [replace(group, rollouts=[r for r in group.rollouts if fits(group, r)]) for group in groups]
        packer = model.module.backbone.packer
        budget = self.strategy.token_budget(max(packer.prompt_cost(group.prompt) for group in groups))
        outputs: dict[Rollout, Tensor] = {}
        with model.active():
            for batch in packer.pack(fitting, budget):
                outputs.update(zip(rollouts_of(batch), model(batch).cpu(), strict=True))
        return [outputs.get(rollout) for rollout in rollouts_of(groups)]

    def _run_classifier(self, conversations: list[Example]) -> list[Tensor | None]:
        device = self.world.device
        encoded = [self._classifier_inputs(conversation) for conversation in conversations]
        pad_id = self.classifier.config.get_text_config().pad_token_id
        outputs: dict[int, Tensor] = {}
        self.classifier.to(device)
        for batch in self._batches([len(inputs["input_ids"]) for inputs in encoded], can_pad=pad_id is not None):
            padded = {}
            for name in encoded[batch[0]]:
                padding = (pad_id or 0) if name == "input_ids" else 0
                rows = [torch.tensor(encoded[index][name]) for index in batch]
                padded[name] = pad_sequence(rows, batch_first=True, padding_value=padding).to(device)
            logits = self.classifier(**padded).logits  # [batch, heads]
            outputs.update(zip(batch, logits.float().cpu(), strict=True))
        if self.offload:
            self.classifier.cpu()
        return [outputs.get(index) for index in range(len(conversations))]

    def _classifier_inputs(self, conversation: Example) -> dict[str, list[int]]:
        """As TRL encodes it for a classifier, unless the classifier takes a pair of texts."""
        encoder = self.encoder
        if self.config.text_pair:
            *prompt, reply = map(encoder.content, conversation.messages)
            has_types = getattr(self.classifier.config, "type_vocab_size", 0) > 1
            return dict(encoder.tokenizer("\n".join(prompt), reply, return_token_type_ids=has_types, verbose=False))
        text = self._text(conversation)
        if encoder.is_chat(conversation):
            ids = encoder.tokenize(text)
        else:
            ids = encoder.tokenizer(text, verbose=False)["input_ids"]
        return {"input_ids": ids, "attention_mask": [1] * len(ids)}

    def _batches(self, lengths: list[int], can_pad: bool) -> Iterator[list[int]]:
        """Indices of the inputs that fit the model. The longest come first, so that there is little padding."""
        order = [index for index, length in enumerate(lengths) if 0 < length <= self.max_tokens]
        order.sort(key=lambda index: -lengths[index])
        while order:
            count = max(1, self.strategy.token_budget(0) // lengths[order[0]]) if can_pad else 1
            yield order[:count]
            order = order[count:]


def _without_last_media(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    last = max((index for index, part in enumerate(parts) if part["type"] != "text"), default=None)
    return [part for index, part in enumerate(parts) if index != last]
