"""`reward` and `dpo`, against TRL, the stock forward pass and their formulas."""

import math

import datasets
import launch
import pytest
import tiny
import tiny_media
import torch
import transformers
import trl
from helpers import ROWS, dataset_of, flat, loader_of, low_ids, read_lines, relative_error, settings_for, stock_model
from launch import PAIRS
from torch.nn.functional import logsigmoid

import lightrft_like
from lightrft_like.algorithms.preferences import bradley_terry
from lightrft_like.cli import main
from lightrft_like.config import RewardModelConfig
from lightrft_like.errors import UserError
from lightrft_like.models.batching import split_by_context
from lightrft_like.models.media import stock_inputs
from lightrft_like.strategies.ddp import Replicated

CHATS = [
    {"prompt": [{"role": "user", "content": row["prompt"]}]}
    | {side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
    for row in PAIRS
]
TRL = {"use_cpu": True, "bf16": False, "max_steps": 1, "per_device_train_batch_size": len(PAIRS), "max_grad_norm": 0,
       "save_strategy": "no", "report_to": "none", "activation_checkpointing": False}  # fmt: skip


def offline(command, path, folder, data=PAIRS, held_out=None, **overrides):
    return getattr(lightrft_like, command)(settings_for(path, folder, True, **overrides), data, held_out)


@pytest.fixture(scope="module")
def terse(tmp_path_factory):
    """Its template puts nothing after a reply's end marker; TRL would train on that, and we do not."""
    folder = tiny.save_text_model(tmp_path_factory.mktemp("terse"), "mistral-window")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = tiny.TEMPLATE.replace("<|end|>\n", "</s>")
    tokenizer.save_pretrained(folder)
    return folder


def first_step_of(trainer):
    gradient = {}

    class Keep(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradient.update({name: p.grad.clone() for name, p in model.named_parameters()})

    trainer.add_callback(Keep())
    return trainer.train().training_loss, gradient


def assert_same_step(line, ours, trainer):
    loss, theirs = first_step_of(trainer)
    assert line["loss"] == pytest.approx(loss, rel=1e-4)
    assert ours.keys() == theirs.keys()
    assert relative_error(flat(ours.values()), flat(theirs[name] for name in ours)) < 1e-4


def test_reward_loss_and_gradient_equal_trl(terse, tmp_path, gradients):
    torch.manual_seed(0)
    start = transformers.AutoModelForSequenceClassification.from_pretrained(terse, num_labels=1)
    tiny.randomise(start).save_pretrained(path := str(tmp_path / "start"))
    transformers.AutoTokenizer.from_pretrained(terse).save_pretrained(path)
    rows = [row | {"margin": index / 4} for index, row in enumerate(CHATS)]
    (line,) = offline("reward", path, tmp_path / "ours", rows, run__max_steps=None, reward_model__centring=0.1).metrics
    settings = trl.RewardConfig(tmp_path / "trl", center_rewards_coefficient=0.1, **TRL)
    assert_same_step(
        line, gradients[0], trl.RewardTrainer(path, settings, train_dataset=datasets.Dataset.from_list(rows))
    )


@pytest.fixture
def moved(terse, monkeypatch):
    """A reference model that differs from the policy, so that the first log-ratios are not 0."""
    model, frozen = tiny.randomise(stock_model(terse), seed=1), Replicated.frozen

    def with_moved_reference(self, module):
        module.backbone.model.load_state_dict(model.state_dict())
        return frozen(self, module)

    monkeypatch.setattr(Replicated, "frozen", with_moved_reference)
    return model


@pytest.mark.parametrize("loss", ["sigmoid", "ipo", "hinge"])
def test_dpo_loss_and_gradient_equal_trl(terse, tmp_path, gradients, moved, loss):
    (line,) = offline(
        "dpo", terse, tmp_path / "ours", CHATS, run__max_steps=None, dpo__loss=loss, dpo__beta=0.3
    ).metrics
    settings = trl.DPOConfig(tmp_path / "trl", loss_type=[loss], beta=0.3, **TRL)
    trainer = trl.DPOTrainer(terse, moved, settings, train_dataset=datasets.Dataset.from_list(CHATS))
    assert_same_step(line, gradients[0], trainer)


def test_a_users_dpo_loss_equals_trls_robust_one_whichever_side_wins(terse, tmp_path, gradients, moved):
    def robust(chosen_logprobs, rejected_logprobs, chosen_lengths, beta, log_metric, noise, **rest):
        reference_lead = rest["reference_chosen_logprobs"] - rest["reference_rejected_logprobs"]
        logits = beta * (chosen_logprobs - rejected_logprobs - reference_lead)
        log_metric("chosen_length", chosen_lengths)
        return (noise * logsigmoid(-logits) - (1 - noise) * logsigmoid(logits)) / (1 - 2 * noise)

    rows = []
    for index, row in enumerate(PAIRS):
        winner, loser = ("a", "b") if index % 2 else ("b", "a")
        responses = {f"response_{winner}": row["chosen"], f"response_{loser}": row["rejected"]}
        rows.append({"prompt": row["prompt"], "winner": winner, **responses})
    options = {"dpo__loss": robust, "dpo__loss_kwargs": {"noise": 0.2}, "dpo__beta": 0.3, "run__max_steps": None}
    before, line = offline(
        "dpo", terse, tmp_path / "ours", rows, rows, strategy__max_tokens_per_batch=64, **options
    ).metrics
    settings = trl.DPOConfig(tmp_path / "trl", loss_type=["robust"], label_smoothing=0.2, beta=0.3, **TRL)
    trainer = trl.DPOTrainer(terse, moved, settings, train_dataset=datasets.Dataset.from_list(CHATS))
    assert_same_step(line, gradients[0], trainer)
    mean_length = sum(len(ids) for ids in trainer.train_dataset["chosen_ids"]) / len(PAIRS)
    assert line["logged/chosen_length"] == before["eval/logged/chosen_length"] == pytest.approx(mean_length)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ("sigmiod", "Did you mean 'sigmoid'"),
        (lambda chosen_logps: chosen_logps, "Did you mean 'chosen_logprobs'"),
        (lambda chosen_logprobs: chosen_logprobs.mean(), "one loss per pair"),
        (lambda reference_chosen_logprobs: reference_chosen_logprobs, "has no gradient"),
    ],
)
def test_a_mistake_in_a_users_dpo_loss_is_named(terse, tmp_path, loss, message):
    with pytest.raises(UserError, match=rf"dpo\.loss.*{message}"):
        offline("dpo", terse, tmp_path, dpo__loss=loss)


def test_sft_loss_and_gradient_equal_trl(terse, tmp_path, gradients):
    rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in CHATS]
    (line,) = offline("sft", terse, tmp_path / "ours", rows, run__max_steps=None).metrics
    settings = trl.SFTConfig(tmp_path / "trl", **TRL)
    assert_same_step(
        line, gradients[0], trl.SFTTrainer(terse, settings, train_dataset=datasets.Dataset.from_list(rows))
    )


def test_bradley_terry_with_a_margin_a_loss_and_a_tie():
    scores, labels = torch.tensor([[[2.0], [1.0]]] * 3), torch.tensor([[1.0], [0.0], [0.5]])
    softplus = [math.log1p(math.exp(x)) for x in (-0.5, 1.5, -1, 1)]
    expected = [softplus[0], softplus[1], (softplus[2] + softplus[3]) / 2]
    losses = bradley_terry(scores, labels, torch.tensor(0.5), centring=0.1)
    assert losses[:, 0].tolist() == pytest.approx([value + 0.9 for value in expected])


def media_pairs(kind):
    return [
        {
            "prompt": "which?",
            f"chosen_{kind}": tiny_media.make_media(kind, seed),
            f"rejected_{kind}": tiny_media.make_media(kind, seed + 1),
        }
        for seed in range(2)
    ]


@pytest.mark.parametrize("pooling", ["last", "attention"])
@pytest.mark.parametrize(("family", "kind"), [("qwen2.5-vl", "video"), ("gemma3", "image"), ("qwen2-audio", "audio")])
def test_scores_equal_pooling_over_the_stock_states(media_model, family, kind, pooling):
    path = media_model(family)
    about_media = dataset_of(path, [PAIRS[0] | {kind: tiny_media.make_media(kind, 2)}], task="scores")
    of_media = dataset_of(path, media_pairs(kind), task="scores")
    groups = [about_media.group(0), of_media.group(0)]
    model = loader_of(path, [groups[0].prompt]).scalar(RewardModelConfig(heads=["a", "b"], pooling=pooling))
    tiny.randomise(model.score)
    stock = getattr(transformers, about_media.encoder.pretrained.model_class).from_pretrained(path)
    expected, encoder = [], about_media.encoder
    for side in (side for group in groups for side in group.example.sides):
        inputs = stock_inputs(encoder.prompt(encoder.transcript(side), side.media), [], "cpu")
        outputs = model.score(stock(**inputs, output_hidden_states=True).hidden_states[-1][0])
        logits, values = outputs.chunk(2, 1)
        expected.append(outputs[-1] if pooling == "last" else (logits.softmax(0) * values).sum(0).view(2, -1).sum(1))
    torch.testing.assert_close(model(split_by_context(groups)), torch.stack(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["llama-tied", "gemma2-softcap", "phi3-longrope", "bloom-alibi"])
def test_a_one_head_model_learns_and_loads_as_a_sequence_classifier(text_model, tmp_path, architecture):
    options = {"run__max_steps": 6, "optim__learning_rate": 1e-2, "reward_model__layer": -2}
    options |= {"model__lora_rank": 2} if architecture == "llama-tied" else {}
    result = offline("reward", text_model(architecture), tmp_path, PAIRS, PAIRS, **options)
    assert result.metrics[-1]["eval/accuracy"] == 1
    model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        result.model_dir, output_loading_info=True
    )
    assert not any(report.values()) and model.config.num_hidden_layers == 1
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.model_dir)
    texts = [
        tokenizer.apply_chat_template(row["prompt"] + row[s], tokenize=False)
        for row in CHATS
        for s in ("chosen", "rejected")
    ]
    scores = model(**tokenizer(texts, padding=True, add_special_tokens=False, return_tensors="pt")).logits.view(-1, 2)
    assert (scores[:, 0] - scores[:, 1]).mean().item() == pytest.approx(result.metrics[-1]["eval/lead"], rel=1e-3)


def test_each_head_learns_its_own_labels_and_reports_its_own_accuracy(llama, tmp_path):
    rows = [row | {"alignment_label": "B", "style_label": "tie" if index else "A"} for index, row in enumerate(PAIRS)]
    rows[1].pop("alignment_label")
    heads = ["preference", "alignment", "style"]
    result = offline(
        "reward", llama, tmp_path, rows, rows, reward_model__heads=heads, run__max_steps=15, optim__learning_rate=1e-2
    )
    assert [result.metrics[-1][f"eval/accuracy/{head}"] for head in heads] == [1, 1, 1]
    first, second = (
        lightrft_like.rewards.get("model", path=str(result.model_dir), head=head)(
            [PAIRS[0]["prompt"]] * 2, ["yes", "no"]
        )
        for head in heads[:2]
    )
    assert first[0] > first[1] and second[0] < second[1]
    with pytest.raises(UserError, match="no label 'coherence', only"):
        offline("reward", llama, tmp_path / "other", rows, reward_model__heads=["coherence"])


@pytest.mark.parametrize(("family", "kind"), [("smolvlm2", "video"), ("qwen2.5-vl", "image"), ("qwen2-audio", "audio")])
def test_every_pair_trainer_learns_in_every_modality(media_model, tmp_path, family, kind):
    path, about = media_model(family), [PAIRS[0] | {kind: tiny_media.make_media(kind, 0)}]
    options = {"run__max_steps": 3, "data__rows_per_step": 2, "optim__learning_rate": 3e-3, "run__save_every": 0}
    for name, command, rows, judge in (
        ("scalar", "reward", media_pairs(kind)[:1], False),
        ("dpo", "dpo", about, False),
        ("judge", "sft", media_pairs(kind)[:1], True),
        ("verdicts", "dpo", media_pairs(kind)[:1], True),
    ):
        metrics = offline(command, path, tmp_path / name, rows, data__judge=judge, **options).metrics
        # Both orders of one pair pull a tiny judge opposite ways, so DPO needs far more steps to lower its loss.
        assert metrics[-1]["loss"] < metrics[0]["loss"] or (name == "verdicts" and metrics[-1]["lead"] != 0), name
    with pytest.raises(UserError, match="row 1: its candidates are media"):
        offline("dpo", path, tmp_path / "refused", media_pairs(kind))


def test_a_judge_trains_by_grpo_on_its_verdicts(llama, tmp_path):
    score = lightrft_like.rewards.get("verdict")
    texts = [
        "<think>2?</think><answer>Response 1 is better</answer>",
        "<answer>A</answer>",
        "Image 2 is better.",
        "1 or 2",
        "<think>It says <answer>A</answer>",
    ]
    assert score(texts, ["<answer>Response 1 is better</answer>"] * 5) == [1, 1, 0, 0, 0]
    settings = settings_for(llama, tmp_path, data__judge=True, data__instruction="Pick.", run__max_steps=1)
    result = lightrft_like.train(settings, ["verdict", low_ids], PAIRS)
    assert result.metrics[0]["unscored/verdict"] == 0
    assert transformers.AutoConfig.from_pretrained(result.model_dir).reward_input["instruction"] == "Pick."


def test_the_critic_starts_as_the_reward_model(text_model, tmp_path):
    path = text_model("mistral-window")
    trained = str(offline("reward", path, tmp_path / "rm").model_dir)
    group = dataset_of(path, PAIRS, task="scores").group(0)
    values = loader_of(path, critic_path=trained).critic()([group]).tolist()
    assert values == pytest.approx(
        lightrft_like.rewards.get("model", path=trained)([PAIRS[0]["prompt"]] * 2, ["yes", "no"]), abs=1e-6
    )
    assert values[0] != values[1]


def test_a_folder_belongs_to_one_command_and_exports_as_that(llama, tmp_path):
    result = offline("reward", llama, tmp_path / "run")
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "again")]) == 0
    assert (tmp_path / "again/model.safetensors").read_bytes() == (result.model_dir / "model.safetensors").read_bytes()
    with pytest.raises(UserError, match="holds a run of `reward`"):
        offline("dpo", llama, tmp_path / "run")
    with pytest.raises(UserError, match=r"dpo\.beta has no effect in `sft`"):
        offline("sft", llama, tmp_path / "other", ROWS, dpo__beta=1)


SHARDED = {
    "fsdp": {"strategy__name": "fsdp"},
    "zero-3": {"strategy__name": "deepspeed"},
    "sequence": {"strategy__sequence_parallel": 2},
}


@pytest.mark.parametrize("strategies", [["fsdp"], pytest.param(["zero-3", "sequence"], marks=pytest.mark.full)])
def test_two_ranks_and_a_resume_give_the_result_of_one_process(strategies, text_model, media_model, tmp_path):
    shared = {"data__rows_per_step": 3, "strategy__max_tokens_per_batch": 90, "evaluate": True}
    kinds = {
        "dpo": {"path": text_model("llama-tied"), "command": "dpo", "data": "pairs"},
        "reward": {
            "path": media_model("qwen2.5-vl"),
            "command": "reward",
            "data": "picture-pairs",
            "reward_model__pooling": "attention",
        },
    }
    if "zero-3" in strategies:
        kinds["by-sides"] = {"path": text_model("phi3-longrope"), "command": "dpo", "data": "pairs"}
    cases = [
        case | shared | SHARDED[strategy] | {"folder": tmp_path / f"{name}-{strategy}", "run__max_steps": steps}
        for name, case in kinds.items()
        for strategy in strategies
        for steps in (1, 2)
        if (name, strategy) != ("by-sides", "sequence")
    ]
    launch.run_cases(2, tmp_path, cases)
    for name, case in kinds.items():
        launch.train_case(**case, **shared, folder=tmp_path / name)
        expected = read_lines(tmp_path / name / "metrics.jsonl")[-1]
        for folder in tmp_path.glob(f"{name}-*"):
            line = read_lines(folder / "metrics.jsonl")[-1]
            for key in ("loss", "grad_norm", "eval/loss"):
                assert line[key] == pytest.approx(expected[key], rel=1e-3), (folder.name, key)
            moments = (flat(launch.stored(run, "actor.exp_avg.").values()) for run in (folder, tmp_path / name))
            assert relative_error(*moments) < 1e-3
