"""The actor and the critic against stock transformers, run one sample at a time."""

import pytest
import tiny
import torch
import transformers
from helpers import (
    actor_of,
    gradient,
    loader_of,
    random_groups,
    relative_error,
    stock_distribution,
    stock_logprobs,
    stock_model,
)
from hypothesis import given
from hypothesis import strategies as st

from lightrft_like import UserError, kernels
from lightrft_like.config import ModelConfig
from lightrft_like.kernels.pytorch import compiled
from lightrft_like.kernels.types import HeadShape, MaskRule
from lightrft_like.models import head, probe
from lightrft_like.models.batching import Packer, rollouts_of

SHAPES = [(9, [4, 1, 11]), (1, [3]), (6, [7, 2])]


def assert_equals_stock(actor, path, budget=1000):
    stock, groups, temperature = stock_model(path), random_groups(SHAPES), 0.7
    for batch in actor.backbone.packer.pack(groups, budget):
        logprobs, entropy, _ = actor(batch, temperature)
        whole = torch.cat(
            [stock_distribution(stock, g.prompt.ids, r.ids, temperature) for g in batch for r in g.rollouts]
        )
        expected = whole[range(len(whole)), [token for r in rollouts_of(batch) for token in r.ids]]
        expected_entropy = -(whole.exp() * whole).sum(-1)
        assert relative_error(logprobs, expected) < 1e-5
        assert relative_error(entropy, expected_entropy) < 1e-5
        factors = torch.linspace(-1, 2, len(logprobs))
        (logprobs * factors + entropy).sum().backward()
        (expected * factors + expected_entropy).sum().backward()
    assert relative_error(gradient(actor), gradient(stock)) < 1e-4


@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_logprobs_entropy_and_gradient_equal_stock(text_model, name):
    actor = actor_of(text_model(name))
    assert actor.backbone.shared == tiny.ARCHITECTURES[name][2]
    assert_equals_stock(actor, text_model(name))


@pytest.mark.parametrize("settings", [{"attention": "plain"}, {"gradient_checkpointing": True}, {}])
@pytest.mark.parametrize("budget", [1, 20])
def test_every_path_and_budget_gives_the_same_gradient(text_model, settings, budget):
    path = text_model("mistral-window")
    assert_equals_stock(actor_of(path, **settings), path, budget)


def test_checkpointing_recomputes_each_layer(llama):
    actor, calls = actor_of(llama, gradient_checkpointing=True), []
    actor.backbone.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    actor(random_groups(SHAPES))[0].sum().backward()
    assert len(calls) == 2


def test_a_group_pays_for_its_prompt_once(llama):
    actor, seen = actor_of(llama), []
    actor.backbone.layers[0].register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[:2]))
    actor(random_groups([(40, [5] * 8)]))
    assert seen == [(1, 40 + 8 * 4)]


def test_only_masked_tokens_are_trained(llama):
    (group,) = random_groups([(5, [5])])
    group.rollouts[0].mask = torch.tensor([1, 1, 0, 0, 1], dtype=torch.bool)
    expected = stock_logprobs(stock_model(llama), group.prompt.ids, group.rollouts[0].ids)[[0, 1, 4]]
    assert torch.allclose(actor_of(llama)([group])[0], expected, atol=1e-5)


def test_the_probe_catches_an_ignored_window_longer_than_itself(tmp_path, monkeypatch):
    path = tiny.save_text_model(tmp_path, "mistral-window", sliding_window=400)
    monkeypatch.setattr(MaskRule, "allows", lambda _, queries, keys: keys <= queries)
    actor = actor_of(path)
    assert not actor.backbone.shared
    assert actor.backbone.text_config.sliding_window == 400
    with pytest.raises(UserError, match="differed from the stock"):
        actor_of(path, attention="shared")


def test_the_probe_catches_undeclared_recurrence(text_model, monkeypatch):
    monkeypatch.setattr(probe, "_unsupported_layers", lambda _: None)
    assert not actor_of(text_model("lfm2-hybrid")).backbone.shared


@pytest.mark.parametrize("name", ["llama-tied", "phi-head-bias", "mamba-recurrent"])
def test_the_critic_reads_the_state_before_each_token(text_model, name):
    config = ModelConfig(path=text_model(name))
    critic, groups = loader_of(config.path).critic(), random_groups(SHAPES)
    assert not critic(groups).any()
    torch.nn.init.normal_(critic.value.weight)
    trunk = transformers.AutoModel.from_pretrained(config.path)
    states = [
        trunk(torch.tensor([g.prompt.ids + r.ids])).last_hidden_state[0, len(g.prompt.ids) - 1 : -1]
        for g in groups
        for r in g.rollouts
    ]
    assert relative_error(critic(groups), critic.value(torch.cat(states))[:, 0]) < 1e-5


@pytest.mark.parametrize("shape", [HeadShape(1001), HeadShape(997, 0.5, 30.0)])
@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.full)])
def test_the_tiled_head_is_exact_with_large_logits_and_an_odd_vocabulary(shape, compiles, monkeypatch, caplog):
    monkeypatch.setitem(head._TILE_ELEMENTS, "cpu", 1)
    monkeypatch.setitem(head._KEPT_ELEMENTS, "cpu", 9 * 512)  # two of the four tiles
    monkeypatch.setattr(compiled, "DEVICES", {"cpu"} if compiles else set())
    if compiles:  # as on a GPU
        monkeypatch.setattr(kernels.cpu, "ENABLED", False)
    torch.manual_seed(0)
    inputs = [torch.randn(9, 16), torch.randn(1001, 16), 120 + torch.randn(1001)]
    targets = torch.tensor([0, 255, 256, 996, 5, 6, 700, 768, 767])
    ours, exact = [t.clone().requires_grad_() for t in inputs], [t.double().requires_grad_() for t in inputs]
    logprobs, entropy = head.token_logprobs(*ours, targets, shape, 0.7)
    logits = (exact[0] @ exact[1].T + exact[2])[:, : shape.vocabulary] * shape.scale
    whole = ((torch.tanh(logits / 30) * 30 if shape.softcap else logits) / 0.7).log_softmax(-1)
    expected, expected_entropy = whole[range(9), targets], -(whole.exp() * whole).sum(-1)
    (logprobs + entropy).sum().backward()
    (expected + expected_entropy).sum().backward()
    pairs = [
        (logprobs, expected),
        (entropy, expected_entropy),
        *((a.grad, b.grad) for a, b in zip(ours, exact, strict=True)),
    ]
    assert max(relative_error(*pair) for pair in pairs) < 1e-4
    assert "unfused" not in caplog.text


@given(
    st.lists(
        st.tuples(st.integers(1, 30), st.lists(st.integers(1, 20), min_size=1, max_size=6)), min_size=1, max_size=5
    ),
    st.integers(1, 120),
    st.booleans(),
)
def test_packing_keeps_every_sample_once_and_within_budget(shapes, budget, shared):
    groups, packer = random_groups(shapes), Packer(shared)
    batches = packer.pack(groups, budget)
    assert sorted(id(r) for batch in batches for r in rollouts_of(batch)) == sorted(map(id, rollouts_of(groups)))
    assert all(packer.cost(batch) <= budget or len(rollouts_of(batch)) == 1 for batch in batches)
    assert all(set(piece.rollouts) <= set(groups[piece.slot].rollouts) for batch in batches for piece in batch)
