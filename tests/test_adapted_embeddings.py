"""Adapters on the embeddings and the output layer, and stored adapters that do not fit the model."""

import peft
import pytest
import tiny
import torch
import transformers
from helpers import (
    ROWS,
    actor_of,
    flat,
    loader_of,
    low_ids,
    random_groups,
    relative_error,
    settings_for,
    stock_logprobs,
    stock_model,
    untimed,
    weights,
)
from launch import run_cases, train_case
from safetensors.torch import load_file, save_file

import lightrft_like
from lightrft_like import UserError
from lightrft_like.config import OptimConfig, StrategyConfig
from lightrft_like.distributed import World
from lightrft_like.engines.weight_sync import stream_weights
from lightrft_like.strategies import make_strategy

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie|embedding|fan_in).*:UserWarning")
DIALOGUES = [{"prompt": row["prompt"], "completion": row["answer"] * 3} for row in ROWS]
PAIRS = [{"prompt": row["prompt"], "chosen": "yes", "rejected": "no"} for row in ROWS]
ON_THE_HEAD = {
    "lora": {"target_modules": ["q_proj", "lm_head"]},
    "whole": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "embed_tokens"]},
}


def saved_adapter(model, folder, **settings):
    """With random weights, as if it had been trained."""
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, **settings)).eval()
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return adapted


def held_out_loss(path, folder):
    settings = settings_for(str(path), folder, True, run__max_steps=1, optim__learning_rate=0)
    return lightrft_like.sft(settings, DIALOGUES, DIALOGUES).metrics[0]["eval/loss"]


@pytest.mark.parametrize(
    ("architecture", "targets"),
    [
        ("llama-tied", ["embed_tokens"]),
        ("llama-tied", ["embed_tokens", "lm_head"]),
        ("gpt2-learned-positions", ["lm_head"]),
        ("t5", ["embed_tokens", "lm_head"]),
        ("gemma3", ["embed_tokens"]),
    ],
)
def test_the_result_has_the_runs_loss_when_an_adapter_unties_the_embeddings(
    text_model, media_model, tmp_path, architecture, targets
):
    if architecture == "t5":
        path = tiny.save_t5(tmp_path / "t5")
    else:
        path = text_model(architecture) if architecture in tiny.ARCHITECTURES else media_model(architecture)
    options = {"model__lora_rank": 4, "model__lora_targets": targets, "optim__learning_rate": 0.03}
    result = lightrft_like.sft(settings_for(path, tmp_path / "run", True, **options), DIALOGUES, DIALOGUES)
    before, after = result.metrics[0]["eval/loss"], result.metrics[-1]["eval/loss"]
    assert after < before - 0.05
    assert held_out_loss(result.model_dir, tmp_path / "again") == pytest.approx(after, abs=1e-4)


@pytest.mark.parametrize("kind", ON_THE_HEAD)
def test_an_adapter_on_the_output_layer_has_pefts_logprobs_and_gradient(llama, tmp_path, kind):
    expected_model = saved_adapter(stock_model(llama), tmp_path, **ON_THE_HEAD[kind])
    actor, (group,) = actor_of(llama, adapter=str(tmp_path)), random_groups([(5, [3, 6])])
    expected = torch.cat([stock_logprobs(expected_model, group.prompt.ids, r.ids) for r in group.rollouts])
    ours = actor([group])[0]
    assert torch.allclose(ours, expected, atol=1e-4)
    ours.sum().backward()
    expected.sum().backward()
    found, wanted = (flat(p.grad for p in m.parameters() if p.requires_grad) for m in (actor, expected_model))
    assert relative_error(found, wanted) < 1e-4


@pytest.mark.parametrize(("kind", "precision"), [("lora", "fp32"), ("lora", "bf16"), ("whole", "fp32")])
def test_ppo_goes_on_from_an_adapter_on_the_output_layer(llama, tmp_path, kind, precision):
    saved_adapter(stock_model(llama), tmp_path / "start", **ON_THE_HEAD[kind])
    options = {"model__adapter": str(tmp_path / "start"), "model__precision": precision, "algorithm": "ppo"}
    result = lightrft_like.train(settings_for(llama, tmp_path / "run", **options), [low_ids], ROWS)
    assert result.metrics[0]["kl"] == 0 != result.metrics[1]["kl"]
    assert result.metrics[1]["logprob_gap"] < (1e-4 if precision == "fp32" else 0.02)
    sample = [1, 5, 6], [7, 8, 9]
    adapted = peft.PeftModel.from_pretrained(stock_model(llama), tmp_path / "run/adapter")
    merged = stock_model(result.model_dir)
    assert torch.allclose(stock_logprobs(merged, *sample), stock_logprobs(adapted, *sample), atol=1e-4)


def test_a_reward_model_with_an_adapter_on_tied_embeddings_keeps_its_loss(llama, tmp_path):
    options = {"model__lora_rank": 2, "model__lora_targets": ["embed_tokens", "lm_head"], "optim__learning_rate": 0.01}
    result = lightrft_like.reward(settings_for(llama, tmp_path / "run", True, **options), PAIRS, PAIRS)
    again = lightrft_like.reward(settings_for(str(result.model_dir), tmp_path / "again", True), PAIRS, PAIRS)
    assert again.metrics[0]["eval/loss"] == pytest.approx(result.metrics[-1]["eval/loss"], abs=1e-5)


def test_ilql_trains_an_adapter_on_the_output_layer(llama, tmp_path):
    rows = [row | {"reward": index} for index, row in enumerate(DIALOGUES)]
    options = {"model__lora_rank": 2, "model__lora_targets": ["lm_head"], "optim__learning_rate": 0.01}
    metrics = lightrft_like.ilql(settings_for(llama, tmp_path, True, **options), rows, rows).metrics
    assert metrics[-1]["eval/awac_loss"] < metrics[0]["eval/awac_loss"] - 0.01


@pytest.mark.full
def test_two_ranks_match_one_with_adapted_embeddings_and_with_skipped_samples(llama, tmp_path):
    jobs = {
        "adapted": {"model__lora_rank": 2, "model__lora_targets": ["embed_tokens", "q_proj", "lm_head"]},
        "skipping": {"algorithm__name": "rejection_sampling", "algorithm__kl_coef": 0.1},
        "one-pass": {"algorithm__name": "dapo", "run__max_steps": None},
    }
    strategies = ("ddp", "fsdp", "deepspeed")
    cases = [
        {"path": llama, "folder": tmp_path / f"{job}-{name}", "strategy__name": name, **settings}
        for job, settings in jobs.items()
        for name in strategies
    ]
    run_cases(2, tmp_path, cases)
    for job, settings in jobs.items():
        alone = train_case(llama, tmp_path / job, **settings).output_dir
        for name in strategies:
            folder = tmp_path / f"{job}-{name}"
            assert relative_error(weights(folder), weights(alone)) < 1e-3
            for ours, expected in zip(untimed(folder), untimed(alone), strict=True):
                assert (ours["entropy"], ours["kl"]) == pytest.approx((expected["entropy"], expected["kl"]), abs=1e-4)


def test_an_engine_that_ties_the_embeddings_gets_no_weights_that_are_untied(llama):
    actor = actor_of(llama, lora_rank=2, lora_targets=["embed_tokens"])
    learner = make_strategy(StrategyConfig(), "fp32", World()).learner(actor, OptimConfig())
    with pytest.raises(UserError, match="use `native`"):
        next(stream_weights(learner))


def test_dora_on_the_output_layer_is_refused_for_its_true_reason(llama, tmp_path):
    saved_adapter(stock_model(llama), tmp_path, target_modules=["lm_head"], use_dora=True)
    with pytest.raises(UserError, match="on the output layer, only plain LoRA"):
        actor_of(llama, adapter=str(tmp_path))


@pytest.mark.parametrize(
    "damage",
    [
        lambda tensors: {key.replace("model.layers", "model.text.layers"): own for key, own in tensors.items()},
        lambda tensors: {key: own for key, own in tensors.items() if ".1." not in key},
        lambda tensors: {key: own.repeat(2, 2) for key, own in tensors.items()},
    ],
    ids=["other-names", "a-layer-missing", "other-sizes"],
)
def test_an_adapter_of_another_model_is_refused(llama, tmp_path, damage):
    saved_adapter(stock_model(llama), tmp_path, target_modules=["q_proj"])
    file = tmp_path / "adapter_model.safetensors"
    save_file(damage(load_file(file)), file)
    with pytest.raises(UserError, match=r"model\.adapter: the weights of .* do not fit model\.path"):
        actor_of(llama, adapter=str(tmp_path))


@pytest.mark.parametrize("settings", [*ON_THE_HEAD.values(), {"target_modules": ["q_proj"]}])
def test_an_adapter_with_a_larger_vocabulary_names_the_added_tokens(llama, tmp_path, settings):
    model = stock_model(llama)
    size = model.config.vocab_size + 2
    model.resize_token_embeddings(size, mean_resizing=False)
    saved_adapter(model, tmp_path, **settings)
    with pytest.raises(UserError, match=f"embeddings for {size} tokens, .* tokens were added"):
        actor_of(llama, adapter=str(tmp_path))


def test_tokens_that_were_added_in_spare_rows_are_found_by_the_tokenizer(tmp_path):
    path = tiny.save_text_model(tmp_path / "base", vocab_size=320)
    saved_adapter(stock_model(path), tmp_path / "adapter", **ON_THE_HEAD["whole"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    tokenizer.save_pretrained(tmp_path / "adapter")
    loader = loader_of(path, adapter=str(tmp_path / "adapter"))
    loader.actor()
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(tmp_path / "adapter")
    with pytest.raises(UserError, match="added tokens, such as '<tool>'"):
        loader.actor()
