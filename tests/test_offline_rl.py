"""ILQL, trajectories as data, encoder-decoder models and training only the top layers."""

import math

import launch
import pytest
import tiny
import tiny_media
import torch
import transformers
from helpers import (
    ROWS,
    actor_of,
    dataset_of,
    flat,
    low_ids,
    random_groups,
    relative_error,
    settings_for,
    stock_logprobs,
    stock_model,
    trajectories,
    untimed,
    validated,
    weights,
)
from safetensors.torch import load_file

import lightrft_like
from lightrft_like.algorithms.ilql import ilql_losses
from lightrft_like.config import IlqlConfig
from lightrft_like.errors import UserError
from lightrft_like.models import backbone
from lightrft_like.models.ilql import HEADS_FILE, GuidedActor

T = torch.tensor


def test_ilql_worked_example():
    outputs = T([-1.0, -2.0]), T([0.5, 0.2]), T([0.3, 1.0]), T([[0.1, 0.4], [1.0, 0.0]]), T([[1.0, 2.0], [3.0, 4.0]])
    losses = ilql_losses(outputs, T([0.0, 1.0]), T([False, True]), IlqlConfig(gamma=0.5, awac_beta=1))
    # Q aims at 0 + 0.5 * 0.2, then at 1. V is 0.2 above its target, then 0.8 below.
    parts = {
        "q_loss": [0.09, 1],
        "value_loss": [0.3 * 0.04, 0.7 * 0.64],
        "cql_loss": [3, 7],
        "awac_loss": [math.exp(-0.2), 2 * math.exp(0.8)],
    }
    parts["loss"] = [q + v + 0.1 * c + a for q, v, c, a in zip(*parts.values(), strict=True)]
    assert {name: own.tolist() for name, own in losses.items()} == {
        name: pytest.approx(own) for name, own in parts.items()
    }


def test_the_heads_equal_their_whole_outputs_on_the_stock_states(llama):
    model, (group,) = GuidedActor(actor_of(llama), 2.0), random_groups([(4, [5])])
    tiny.randomise(model.target)
    ids = group.rollouts[0].ids
    output = stock_model(llama)(T([group.prompt.ids + ids]), output_hidden_states=True)
    states, at = output.hidden_states[-1][0, 3:-1], (range(5), ids)
    _, values, target, qs, surprises = model([group])
    torch.testing.assert_close(values, model.value(states)[:, 0])
    torch.testing.assert_close(target, torch.minimum(*(head(states)[at] for head in model.target)))
    torch.testing.assert_close(qs, torch.stack([head(states)[at] for head in model.q], 1))
    torch.testing.assert_close(surprises, torch.stack([-head(states).log_softmax(1)[at] for head in model.q], 1))
    paper = output.logits[0, 3:-1].log_softmax(1) + 2 * (
        torch.minimum(*(h(states) for h in model.q)) - model.value(states)
    )
    torch.testing.assert_close(model.logits(states).softmax(1), paper.softmax(1))


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return tiny.save_t5(tmp_path_factory.mktemp("t5"))


@pytest.mark.parametrize("architecture", ["llama-tied", "bloom-alibi", "t5"])
def test_ilql_prefers_the_rare_good_answer_that_sft_does_not(text_model, t5, tmp_path, architecture):
    path = t5 if architecture == "t5" else text_model(architecture)
    options = {
        "run__max_steps": 60,
        "optim__learning_rate": 1e-2,
        "data__rows_per_step": 4,
        "run__eval_every": 0,
        "run__save_every": 0,
    }
    imitated = lightrft_like.sft(settings_for(path, tmp_path / "sft", True, **options), launch.SCORED)
    options |= {"ilql__guidance": 4, "ilql__target_every": 1, "rollout__max_new_tokens": 4}
    held_out = [{"prompt": "?", "answer": "ok"}]
    guided = lightrft_like.ilql(
        settings_for(path, tmp_path / "ilql", True, **options), launch.SCORED, held_out, "exact_match"
    )
    assert [line["eval/reward"] for line in (guided.metrics[0], guided.metrics[-1])] == [0, 1]
    assert [lightrft_like.generate(result.model_dir, ["?"], max_new_tokens=4) for result in (imitated, guided)] == [
        ["no"],
        ["ok"],
    ]
    assert lightrft_like.generate(guided.model_dir, ["?"], guidance=0, max_new_tokens=4) == ["no"]
    assert load_file(guided.model_dir / HEADS_FILE).keys() > {"value.0.weight", "q.1.2.bias"}


@pytest.mark.parametrize(
    ("reward", "message"), [(None, "row 1: it has no 'reward'"), ("good", "not a finite number"), (1, "do not differ")]
)
def test_ilql_needs_rewards_that_differ(llama, tmp_path, reward, message):
    with pytest.raises(UserError, match=message):
        lightrft_like.ilql(settings_for(llama, tmp_path, True), [launch.SCORED[0] | {"reward": reward}])


def test_trajectories_feed_sft_dpo_and_ilql_with_their_own_ids(media_model, llama, tmp_path):
    path = media_model("qwen2.5-vl")
    tiny_media.make_media("image", 0).save(tmp_path / "a.png")
    lightrft_like.train(
        settings_for(path, tmp_path / "rl"), low_ids, [ROWS[0] | {"image": str(tmp_path / "a.png")}, ROWS[1]]
    )
    samples, folder = trajectories(tmp_path / "rl"), tmp_path / "rl" / "trajectories"
    good = dataset_of(path, folder, supervised=True, min_reward=0.4)
    kept = [good.group(row) for row in range(len(good)) if good.example(row)]
    assert [(g.prompt.ids, g.rollouts[0].ids) for g in kept] == [
        (s["prompt_ids"], s["completion_ids"]) for s in samples if s["reward"] >= 0.4
    ]
    assert 0 < len(kept) < 16 and any(group.prompt.media for group in kept)
    pairs = dataset_of(path, folder, task="replies")
    for row in range(4):
        ranked = sorted(samples[4 * row : 4 * row + 4], key=lambda sample: -sample["reward"])
        assert [r.ids for r in pairs.group(row).rollouts] == [ranked[0]["completion_ids"], ranked[-1]["completion_ids"]]
    for command in ("sft", "dpo", "ilql", "reward"):
        first, last = getattr(lightrft_like, command)(settings_for(path, tmp_path / command, True), folder).metrics
        assert last["loss"] < first["loss"], command
    with pytest.raises(UserError, match="another tokenizer or processor"):
        validated(dataset_of(llama, [s | {"prompt_ids": [7]} for s in samples if not s["media"]], supervised=True))


def t5_logprobs(model, prompt_ids, ids):
    return model(T([prompt_ids]), labels=T([ids])).logits[0].log_softmax(1)[range(len(ids)), ids]


def test_t5_samples_and_trains_as_the_stock_model_with_one_encoder_row_per_group(t5, tmp_path, gradients, monkeypatch):
    rows, forward = [], transformers.models.t5.modeling_t5.T5Stack.forward

    def counting(self, *args, **kwargs):
        rows.extend([] if self.is_decoder else [len(kwargs["input_ids"])])
        return forward(self, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(transformers.models.t5.modeling_t5.T5Stack, "forward", counting)
        settings = settings_for(
            t5,
            tmp_path,
            algorithm__name="dr_grpo",
            run__max_steps=1,
            rollout__stop=list("abcdefghijklmnopqrstuvwxyz"),
            data__shuffle=False,
        )
        lightrft_like.train(settings, low_ids, [{"prompt": letter * 400} for letter in "ab"])
    assert rows[-2:] == [2, 2]  # sampling, then the update
    model, samples, loss = transformers.AutoModelForSeq2SeqLM.from_pretrained(t5), trajectories(tmp_path), 0
    assert len({len(sample["completion_ids"]) for sample in samples}) > 1 and samples[0]["prompt_ids"][-1] == 2
    for sample in samples:
        logprobs = t5_logprobs(model, sample["prompt_ids"], sample["completion_ids"])
        assert sample["logprobs"] == pytest.approx(logprobs.tolist(), abs=1e-4)
        loss -= (
            (sample["reward"] - sum(s["reward"] for s in samples if s["group"] == sample["group"]) / 4)
            * logprobs.sum()
            / 48
        )
    loss.backward()
    assert relative_error(flat(gradients[0].values()), flat(p.grad for p in model.parameters())) < 1e-4


def test_t5_sft_has_the_stock_loss(t5, tmp_path):
    result = lightrft_like.sft(settings_for(t5, tmp_path, True, run__max_steps=None), ROWS[:1])
    model, tokenizer = (
        transformers.AutoModelForSeq2SeqLM.from_pretrained(t5),
        transformers.AutoTokenizer.from_pretrained(t5),
    )
    expected = model(**tokenizer(ROWS[0]["prompt"], text_target=ROWS[0]["answer"], return_tensors="pt")).loss
    assert result.metrics[0]["loss"] == pytest.approx(expected.item(), rel=1e-5)
    with pytest.raises(UserError, match="neither preference pairs"):
        lightrft_like.dpo(settings_for(t5, tmp_path / "dpo", True), launch.PAIRS)


@pytest.mark.parametrize("architecture", ["llama-tied", "gpt2-learned-positions", "gemma2-softcap", "mixtral-experts"])
def test_top_layers_have_the_gradient_of_plain_freezing(text_model, tmp_path, gradients, architecture):
    path = text_model(architecture)
    lightrft_like.train(
        settings_for(path, tmp_path, model__train_layers=1, run__max_steps=1, algorithm__advantage="centred"),
        low_ids,
        ROWS,
    )
    model, samples = stock_model(path), trajectories(tmp_path)
    for sample in samples:
        advantage = sample["reward"] - sum(s["reward"] for s in samples if s["group"] == sample["group"]) / 4
        (-advantage * stock_logprobs(model, sample["prompt_ids"], sample["completion_ids"]).mean() / 8).backward()
    late = [
        n
        for n, _ in model.named_parameters()
        if ".1." in n or n.endswith(("model.norm.weight", "lm_head.weight")) or "ln_f" in n
    ]
    assert list(gradients[0]) == late
    assert relative_error(flat(gradients[0].values()), flat(model.get_parameter(name).grad for name in late)) < 1e-4


def test_policy_reference_and_critic_share_one_pass_through_the_trunk(media_model, tmp_path, monkeypatch):
    case = {
        "path": media_model("qwen3-vl"),
        "data": "media",
        "model__train_layers": 1,
        "algorithm__name": "ppo",
        "optim__updates_per_step": 2,
    }
    passes, reused = [], backbone.reusing_frozen_layers

    def counting(trunk, batch, origin):
        passes.append(all((origin, r) in group.prompt.tower_outputs for group in batch for r in group.rollouts))
        return reused(trunk, batch, origin)

    monkeypatch.setattr(backbone, "reusing_frozen_layers", counting)
    launch.train_case(**case, folder=tmp_path / "shared")
    assert passes == [False, *[True] * 6] * 2
    monkeypatch.setattr(
        backbone,
        "reusing_frozen_layers",
        lambda *_: torch.enable_grad() if torch.is_grad_enabled() else torch.no_grad(),
    )
    launch.train_case(**case, folder=tmp_path / "frozen")
    for key in ("kl", "grad_norm", "critic_grad_norm"):
        assert untimed(tmp_path / "shared")[-1][key] == pytest.approx(untimed(tmp_path / "frozen")[-1][key], rel=1e-3)


@pytest.mark.parametrize(
    "strategy", ["fsdp", pytest.param("deepspeed", marks=pytest.mark.full), pytest.param("ddp", marks=pytest.mark.full)]
)
def test_all_of_these_run_on_two_ranks_and_resume_exactly(llama, t5, tmp_path, strategy):
    ilql = {"command": "ilql", "data": "scored", "ilql__target_every": 1, "data__rows_per_step": 3}
    kinds = {
        "ilql": ilql | {"path": llama},
        "t5-ilql": ilql | {"path": t5},
        "t5-ppo": {"path": t5, "algorithm__name": "ppo"},
        "top": {"path": llama, "model__train_layers": 1, "algorithm__name": "ppo", "optim__updates_per_step": 2},
        "rejection": {"path": llama, "algorithm__name": "rejection_sampling", "algorithm__quantiles": (0.5, 0.5)},
    }
    runs = (("whole", 3), ("cut", 2), ("cut", 3))
    cases = [
        case | {"folder": tmp_path / f"{name}-{run}", "run__max_steps": steps, "strategy__name": strategy}
        for name, case in kinds.items()
        for run, steps in runs
    ]
    launch.run_cases(2, tmp_path, cases)
    for name, case in kinds.items():
        whole, cut = (tmp_path / f"{name}-{run}" for run in ("whole", "cut"))
        assert untimed(cut) == untimed(whole) and torch.equal(weights(cut), weights(whole)), name
        launch.train_case(**case, folder=tmp_path / name, run__max_steps=3)
        assert [line["grad_norm"] for line in untimed(whole)] == pytest.approx(
            [line["grad_norm"] for line in untimed(tmp_path / name)], rel=1e-2
        ), name
