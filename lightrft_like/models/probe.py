"""Start-up checks of the fast paths against the stock forward pass of the model at hand."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor

from lightrft_like.data.encoding.encoder import Encoder
from lightrft_like.data.types import Example, Group, Media, Prompt, Rollout
from lightrft_like.errors import UserError, first_line
from lightrft_like.kernels.types import HeadShape
from lightrft_like.models.actor import Actor
from lightrft_like.models.backbone import Backbone, Path
from lightrft_like.models.batching import rollouts_of
from lightrft_like.models.hooks import attribute_set, forward_replaced
from lightrft_like.peft_internals import base_layer

_TOLERANCE = 1e-3  # on log-probs in fp32, where round-off stays below 1e-4
_BUDGET = 8192  # tokens in a micro-batch of the probe
_MEASURED_TOKENS = 16
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


@torch.no_grad()
def measure_head(backbone: Backbone, vocabulary: int) -> HeadShape:
    """Find the logit scale and soft-cap by feeding known values out of the output layer.

    Architectures keep them under many names, and apply them outside that layer.
    """
    head = backbone.model.get_output_embeddings()
    if not isinstance(base_layer(head), torch.nn.Linear):
        raise UserError(f"model.path: {type(backbone.model).__name__} has no linear output layer")
    # A soft-cap leaves the small value as it is, which gives the scale, and turns the large one into the cap.
    small, large = 2.0**-10, 2.0**30

    def known_values(states: Tensor) -> Tensor:
        values = states.new_zeros(*states.shape[:-1], head.out_features)
        values[..., 0], values[..., 1] = small, large
        return values

    with backbone.stock() as model, forward_replaced(head, known_values):
        logits = model(**backbone.stock_inputs(Prompt([0, 1]), []), use_cache=False).logits[0, -1]
    scale = logits[0].item() / small
    ceiling = logits[1].item()
    softcap = ceiling if ceiling < scale * large / 2 else None
    return HeadShape(min(vocabulary, head.out_features), scale, softcap)


@torch.no_grad()
def choose_path(actor: Actor, wanted: str, tokens: Sequence[int], prompts: Sequence[Prompt]) -> str:
    """Switch on the fastest exact path, and say which and why.

    `tokens` are ordinary ids to write text with; `prompts` are real ones that cover the data's kinds of media.
    """
    backbone = actor.backbone
    groups = _trial_groups(tokens, prompts)
    # The towers count as frozen meanwhile, so that each runs once per prompt for all the comparisons.
    with _small_windows(backbone), attribute_set(backbone, "frozen_towers", backbone.towers):
        expected = {rollout: _stock_logprobs(actor, group, rollout) for group in groups for rollout in group.rollouts}
        if wanted == "plain":
            obstacle: str | None = "model.attention is 'plain'"
        else:
            obstacle = _unsupported_layers(backbone) or _mismatch(actor, "shared", groups, expected)
        if obstacle is None:
            return "shared-prompt attention, which matched the stock forward pass"
        if wanted == "shared":
            raise UserError(f"model.attention: prompts cannot be shared in this model: {obstacle}")
        failure = _mismatch(actor, "padded", groups, expected)
        if failure:
            failure = _mismatch(actor, "single", groups, expected)
        if failure:
            raise UserError(f"model.path: this architecture is not supported on the plain path: {failure}")
    return f"the plain {backbone.path} path, because {obstacle}"


@torch.enable_grad()
def measure_token_bytes(backbone: Backbone, dtype: torch.dtype) -> int:
    """The activation memory that a token takes until the backward pass.

    It is the difference between two lengths, in which the weights and their casts cancel.
    """

    def saved_bytes(length: int) -> int:
        saved: dict[int, Tensor] = {}  # by address; the tensors are held, so that no address is used twice
        rollout = Rollout([0] * length, torch.ones(length, dtype=torch.bool))

        def record(tensor: Tensor) -> Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.detach()
            return tensor.detach()

        autocast = torch.autocast(backbone.device.type, dtype, enabled=dtype != torch.float32)
        with autocast, torch.autograd.graph.saved_tensors_hooks(record, Tensor.detach):
            backbone([Group(Prompt([0]), [rollout])])
        total = sum(tensor.untyped_storage().nbytes() for tensor in saved.values())
        saved.clear()
        return total

    return (saved_bytes(2 * _MEASURED_TOKENS) - saved_bytes(_MEASURED_TOKENS)) // _MEASURED_TOKENS


def media_samples(encoder: Encoder) -> list[Prompt]:
    """For a model that comes without data: a small picture, or else a sound, to be probed with."""
    random = np.random.default_rng(0)
    candidates = [
        Media("image", random.integers(0, 256, (64, 64, 3), np.uint8)),
        Media("audio", random.uniform(-1, 1, 8000), 16000),
    ]
    items = [item for item in candidates if item.kind in encoder.pretrained.preprocessors][:1]
    examples = [Example([encoder.message("user", item, "?")], [item], "?", {}, plain=True) for item in items]
    return [encoder.prompt(encoder.render(example), example.media) for example in examples]


def _trial_groups(tokens: Sequence[int], prompts: Sequence[Prompt]) -> list[Group]:
    """Two groups of random text, and a group for each prompt with media."""
    generator = torch.Generator().manual_seed(0)

    def text(length: int) -> list[int]:
        return [tokens[index] for index in torch.randint(len(tokens), (length,), generator=generator).tolist()]

    def responses(*lengths: int) -> list[Rollout]:
        return [Rollout(text(length), torch.ones(length, dtype=torch.bool)) for length in lengths]

    groups = [Group(Prompt(text(6)), responses(5, 7)), Group(Prompt(text(3)), responses(4))]
    return groups + [Group(Prompt(prompt.ids, media=prompt.media), responses(4)) for prompt in prompts]


def _stock_logprobs(actor: Actor, group: Group, rollout: Rollout) -> Tensor:
    """[response tokens], from the transformers model on this one sample."""
    backbone = actor.backbone
    kept = len(rollout.ids) + 1
    inputs = backbone.stock_inputs(group.prompt, rollout.ids)
    with backbone.stock() as model, backbone.reusing_towers(group.prompt):
        if "logits_to_keep" in inspect.signature(model.forward).parameters:
            inputs["logits_to_keep"] = kept
        logits = model(**inputs, use_cache=False).logits[0, -kept:-1, : actor.shape.vocabulary]
    return logits.float().log_softmax(-1)[range(kept - 1), rollout.ids]


def _unsupported_layers(backbone: Backbone) -> str | None:
    """Why the model's declared layer types rule shared-prompt attention out. The comparison finds undeclared ones."""
    if backbone.model.config.is_encoder_decoder:
        return "it is an encoder-decoder model, whose encoder runs once per group"
    kinds = set(getattr(backbone.text_config, "layer_types", None) or ()) - _ATTENTION_LAYERS
    if kinds:
        return f"its {', '.join(sorted(kinds))} layers carry state from one token to the next"
    return None


def _mismatch(actor: Actor, path: Path, groups: list[Group], expected: dict[Rollout, Tensor]) -> str | None:
    """Switches to `path`, and says how its log-probs differ from the `expected` ones, if they do."""
    actor.backbone.use_path(path)
    try:
        batches = actor.backbone.packer.pack(groups, _BUDGET)
        errors = [actor(batch)[0] - torch.cat([expected[r] for r in rollouts_of(batch)]) for batch in batches]
        error = torch.cat(errors).abs().max().item()
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # an architecture may do anything with a mask or an argument it did not expect
        return f"the model raised {type(failure).__name__}: {first_line(failure)}"
    return None if error < _TOLERANCE else f"its log-probs differed from the stock forward pass by {error:.2g}"


@contextmanager
def _small_windows(backbone: Backbone) -> Iterator[None]:
    """Shrinks sliding windows and chunks. Real ones are far longer than the probe, and would go untested."""
    with ExitStack() as stack:
        for owner in (backbone.text_config, *backbone.decoder.modules()):
            for name in ("sliding_window", "attention_chunk_size"):
                if isinstance(vars(owner).get(name), int) and vars(owner)[name] > 4:
                    stack.enter_context(attribute_set(owner, name, 4))
        yield
