"""LoRA, QLoRA, 8-bit AdamW, the moving average, the experts' loss, and `export`."""

import os

import peft
import pytest
import tiny
import torch
from helpers import (
    ROWS,
    actor_of,
    flat,
    gradient,
    low_ids,
    random_groups,
    relative_error,
    settings_for,
    stock_logprobs,
    stock_model,
    trajectories,
    untimed,
    weights,
)
from launch import stored, train_case

import lightrft_like
from lightrft_like import UserError
from lightrft_like.cli import main
from lightrft_like.config import StrategyConfig
from lightrft_like.distributed import World
from lightrft_like.models import loading
from lightrft_like.strategies import Footprint
from lightrft_like.strategies import factory as choice

SAMPLE = [1, 5, 6], [7, 8, 9]


def test_lora_trains_the_adapter_alone_with_one_copy_of_the_model(llama, tmp_path, monkeypatch):
    built, load = [], loading.ModelLoader._load
    monkeypatch.setattr(loading.ModelLoader, "_load", lambda *arguments: built.append(1) or load(*arguments))
    result = train_case(llama, tmp_path / "run", model__lora_rank=2, run__max_steps=3, optim__learning_rate=1e-2)
    assert len(built) == 1
    assert all("lora_" in key for key in stored(tmp_path / "run", "actor.model"))
    assert result.metrics[0]["kl"] == 0 < result.metrics[-1]["kl"]
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "adapter"), "--no-merge"]) == 0
    merged = stock_logprobs(stock_model(result.model_dir), *SAMPLE)
    for folder in (tmp_path / "adapter", tmp_path / "run/adapter"):
        assert torch.allclose(
            stock_logprobs(peft.PeftModel.from_pretrained(stock_model(llama), folder), *SAMPLE), merged, atol=1e-5
        )
    assert not torch.allclose(stock_logprobs(stock_model(llama), *SAMPLE), merged, atol=1e-3)


def test_lora_on_experts_in_bf16_starts_at_its_reference(text_model, tmp_path):
    metrics = train_case(text_model("mixtral-experts"), tmp_path, model__lora_rank=2, model__precision="bf16").metrics
    assert metrics[0]["kl"] == 0 < metrics[1]["kl"]


def test_a_continued_adapter_is_its_own_reference_also_after_a_resume(llama, tmp_path):
    start = peft.get_peft_model(
        stock_model(llama), peft.LoraConfig(r=2, init_lora_weights=False, lora_dropout=0.5)
    ).eval()
    start.save_pretrained(tmp_path / "start")
    for folder, steps in (("whole", 3), ("resumed", 2), ("resumed", 3)):
        train_case(llama, tmp_path / folder, model__adapter=str(tmp_path / "start"), run__max_steps=steps)
    first = trajectories(tmp_path / "whole")[0]
    expected = stock_logprobs(start, first["prompt_ids"], first["completion_ids"])
    assert torch.allclose(torch.tensor(first["logprobs"]), expected, atol=1e-4)
    assert untimed(tmp_path / "whole")[0]["kl"] == 0
    assert untimed(tmp_path / "resumed") == untimed(tmp_path / "whole")


def test_qlora_learns_on_4_bit_weights(tmp_path):
    path = tiny.save_text_model(tmp_path / "base", hidden_size=64, intermediate_size=128)
    layer = actor_of(path, lora_rank=2, load_in_4bit=True).backbone.layers[0].mlp.up_proj
    assert (layer.base_layer.weight.dtype, layer.base_layer.weight.numel()) == (torch.uint8, 64 * 128 // 2)
    options = {"model__lora_rank": 8, "model__load_in_4bit": True, "optim__learning_rate": 1e-2, "run__max_steps": 20}
    metrics = train_case(path, tmp_path / "run", rollout__group_size=8, **options).metrics
    assert sum(line["reward"] for line in metrics[-4:]) / 4 > sum(line["reward"] for line in metrics[:4]) / 4 + 0.15
    assert max(line["logprob_gap"] for line in metrics) < 1e-3


def test_8_bit_adamw_follows_adamw(llama, tmp_path):
    for name in ("adamw", "adamw_8bit"):
        train_case(llama, tmp_path / name, True, optim__optimizer=name, run__max_steps=4)
    start = flat(stock_model(llama).parameters())
    changes = [flat(stock_model(tmp_path / name / "model").parameters()) - start for name in ("adamw_8bit", "adamw")]
    assert 0 < relative_error(*changes) < 0.1
    with pytest.raises(UserError, match="resumes only as it was saved"):
        train_case(
            llama, tmp_path / "adamw_8bit", True, optim__optimizer="adamw_8bit", run__max_steps=5, strategy__name="fsdp"
        )


def test_the_moving_average_and_exports_of_earlier_checkpoints(llama, tmp_path):
    train_case(llama, tmp_path / "run", optim__ema_decay=0.75, run__save_every=1)
    assert main(["export", str(tmp_path / "run/checkpoints/step-000001"), str(tmp_path / "first")]) == 0
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "ema"), "--ema"]) == 0
    start, first, second, average, exported = (
        flat(stock_model(path).parameters())
        for path in (llama, tmp_path / "first", tmp_path / "run/model", tmp_path / "run/model-ema", tmp_path / "ema")
    )
    assert torch.allclose(average, 0.75 * (0.75 * start + 0.25 * first) + 0.25 * second, atol=1e-6)
    assert torch.equal(average, exported)
    for arguments in ([tmp_path / "first"], [tmp_path / "new", "--no-merge"], [tmp_path / "new", "--best"]):
        assert main(["export", str(tmp_path / "run"), *map(str, arguments)]) == 2


def test_the_last_checkpoints_and_the_best_are_kept(llama, tmp_path):
    def peaks_at_step_2(completion_ids, trainer_state, **_):
        return [float(trainer_state.global_step == 1)] if len(completion_ids) == 1 else low_ids(completion_ids)

    for folder, steps in (("short", 2), ("long", 4), ("long", 6)):
        settings = settings_for(llama, tmp_path / folder, run__max_steps=steps, run__eval_every=1, run__save_every=1)
        lightrft_like.train(settings, [peaks_at_step_2], ROWS, ROWS[:1])
    assert sorted(os.listdir(tmp_path / "long/checkpoints")) == ["step-000002", "step-000005", "step-000006"]
    assert main(["export", str(tmp_path / "long"), str(tmp_path / "best/model"), "--best"]) == 0
    assert torch.equal(weights(tmp_path / "best"), weights(tmp_path / "short"))


@pytest.mark.parametrize("attention", ["shared", "plain"])
def test_the_experts_loss_is_stocks_on_each_sample(text_model, attention):
    path, groups = text_model("mixtral-experts"), random_groups([(5, [3, 6]), (2, [4])])
    actor, stock = actor_of(path, attention=attention), stock_model(path)
    samples = [torch.tensor([group.prompt.ids + r.ids[:-1]]) for group in groups for r in group.rollouts]
    expected, ours = sum(stock(ids, output_router_logits=True).aux_loss for ids in samples), actor(groups, 1.0, True)[2]
    expected.backward()
    ours.backward()
    assert ours.item() == pytest.approx(expected.item())
    assert relative_error(gradient(actor), gradient(stock)) < 1e-4


@pytest.mark.parametrize("supervised", [False, True])
def test_the_experts_loss_enters_the_update(text_model, tmp_path, gradients, supervised):
    for coefficient in (0, 1, 2):
        train_case(
            text_model("mixtral-experts"),
            tmp_path / str(coefficient),
            supervised,
            optim__aux_loss_coef=coefficient,
            run__max_steps=1,
        )
    none, once, twice = (flat(update.values()) for update in gradients)
    assert relative_error(twice - once, once - none) < 1e-3


@pytest.mark.parametrize(("billions", "expected"), [(0.5, "Replicated"), (7, "FullySharded")])
def test_auto_shards_what_does_not_fit(monkeypatch, billions, expected):
    monkeypatch.setattr(choice, "memory_of", lambda _: (80e9, 80e9))
    monkeypatch.setattr(World, "gather", lambda _, value: [value])
    footprint = Footprint(int(billions * 1e9), int(billions * 1e9))
    assert type(choice.make_strategy(StrategyConfig(), "bf16", World(size=8), footprint)).__name__ == expected
