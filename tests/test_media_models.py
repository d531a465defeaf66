"""Vision- and audio-language models against their own processors and stock forward passes."""

import pytest
import torch
import transformers
from helpers import (
    actor_of,
    dataset_of,
    flat,
    generate,
    gradient,
    loader_of,
    low_ids,
    relative_error,
    rollout_of,
    settings_for,
    stock_logprobs,
    trajectories,
    validated,
)
from tiny_media import FAMILIES, make_media, mixed_rows

import lightrft_like
from lightrft_like import UserError
from lightrft_like.config import DataConfig, ModelConfig
from lightrft_like.data.dataset import Dataset
from lightrft_like.data.encoding import encoder as encoding
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.data.types import Group
from lightrft_like.models.batching import rollouts_of


class Stock:
    """Shares no code with the package: the processor applies its own template, and the model runs on one sample."""

    def __init__(self, path):
        self.processor = transformers.AutoProcessor.from_pretrained(path)
        name = transformers.AutoConfig.from_pretrained(path).architectures[0]
        self.model = getattr(transformers, name).from_pretrained(path, attn_implementation="eager")

    def inputs(self, row):
        text = row["prompt"]
        content = [
            {"type": piece} if piece in ("image", "video", "audio") else {"type": "text", "text": piece}
            for piece in text.replace(">", "<").split("<")
        ]
        text = self.processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        media = {"images": [row["images"]]} if "images" in row else {}
        if "audios" in row:
            media |= {"audio": [clip["array"] for clip in row["audios"]], "sampling_rate": 16000}
        if "videos" in row:
            timing = {"total_num_frames": 4, "fps": 2.0, "duration": 2.0, "frames_indices": [0, 1, 2, 3]}
            media |= {
                "videos": [row["videos"]],
                "video_metadata": [timing] * len(row["videos"]),
                "do_sample_frames": False,
            }
        inputs = dict(
            self.processor(text=[text], **media, add_special_tokens=not text.startswith("<s>"), return_tensors="pt")
        )
        return inputs.pop("input_ids")[0].tolist(), {k: v for k, v in inputs.items() if k != "attention_mask"}

    def logprobs(self, row, ids):
        prompt, media = self.inputs(row)
        aligned = {k: torch.nn.functional.pad(v, (0, len(ids))) for k, v in media.items() if "token_type" in k}
        return stock_logprobs(self.model, prompt, ids, **media | aligned)


def prepared(path, rows, **settings):
    dataset = dataset_of(path, rows)
    return actor_of(path, validated(dataset).samples, **settings), [dataset.group(row, row) for row in range(len(rows))]


def placeholders(path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    names = [f"{kind}_token" for kind in ("image", "video", "audio", "vision_bos", "audio_bos")]
    return [tokenizer.convert_tokens_to_ids(getattr(tokenizer, name)) for name in names if hasattr(tokenizer, name)]


CASES = [(family, "auto") for family in FAMILIES] + [
    ("qwen3-vl", "plain"),
    ("qwen2-audio", "plain"),
    ("gemma3", "plain"),
]


@pytest.mark.parametrize(("family", "attention"), CASES)
def test_engine_trainer_and_gradient_equal_stock_on_mixed_rows(media_model, family, attention):
    path, rows = media_model(family), mixed_rows(FAMILIES[family][1])
    (actor, groups), stock = prepared(path, rows, attention=attention), Stock(path)
    assert actor.backbone.shared == (attention == "auto" and family != "llava-recurrent")
    assert [group.prompt.ids for group in groups] == [stock.inputs(row)[0] for row in rows]
    results = generate(path, [group.prompt for group in groups], 3, actor, max_new_tokens=4)
    for group, rollouts in zip(groups, results, strict=True):  # the stock forward cannot take a sampled placeholder
        group.rollouts = [rollout for rollout in rollouts if not set(rollout.ids) & set(placeholders(path))]
    expected = flat(stock.logprobs(rows[group.row], r.ids) for group in groups for r in group.rollouts)
    assert relative_error(flat(r.sampler_logprobs for r in rollouts_of(groups)), expected) < 1e-5
    batches = actor.backbone.packer.pack(groups, 10_000)
    expected = flat(stock.logprobs(rows[g.row], r.ids) for batch in batches for g in batch for r in g.rollouts)
    logprobs, factors = flat(actor(batch)[0] for batch in batches), torch.linspace(-1, 2, len(expected))
    assert relative_error(logprobs, expected) < 1e-5
    (logprobs * factors).sum().backward()
    (expected * factors).sum().backward()
    assert relative_error(gradient(actor), gradient(stock.model)) < 1e-4
    assert len(actor.backbone.towers) == (2 if family == "qwen2.5-omni" else 1)
    for name, tower in actor.backbone.towers.items():
        assert relative_error(gradient(tower), gradient(stock.model.get_submodule(name))) < 1e-4


@pytest.mark.parametrize("family", ["qwen2.5-omni", "llava-recurrent"])
def test_a_placeholder_in_a_response_is_an_ordinary_token(media_model, family):
    path = media_model(family)
    actor, (group, *_) = prepared(path, mixed_rows(["image"]))
    group.rollouts = [rollout_of([*placeholders(path), 50]), rollout_of([60, 61])]
    together = actor([group])[0]
    assert torch.allclose(together[-2:], Stock(path).logprobs(mixed_rows(["image"])[0], [60, 61]), atol=1e-5)
    assert together.isfinite().all()


def test_the_critic_sees_the_media(media_model):
    config = ModelConfig(path=media_model("qwen2.5-vl"))
    critic, stock, (row, *_) = (
        loader_of(config.path).critic(),
        Stock(config.path),
        mixed_rows(["image"]),
    )
    torch.nn.init.normal_(critic.value.weight)
    ids, media = stock.inputs(row)
    expected = critic.value(stock.model.model(torch.tensor([ids]), **media).last_hidden_state[0, -1])
    group = Group(dataset_of(config.path, [row]).group(0).prompt, [rollout_of([5])])
    assert torch.allclose(critic([group]), expected, atol=1e-4)


@pytest.mark.parametrize(("frozen", "passes"), [(True, 1), (False, 6)])
def test_media_is_decoded_once_and_encoded_once_per_pass(media_model, tmp_path, monkeypatch, frozen, passes):
    """PPO's passes: prefill, reference, old policy, values, critic update, actor update."""
    path, counts = media_model("llava"), {"decoded": 0, "encoded": 0}

    def counting(owner, name, key):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: counts.update({key: counts[key] + 1}) or original(*a, **k))

    counting(encoding, "decode_image", "decoded")
    counting(transformers.models.clip.modeling_clip.CLIPVisionEmbeddings, "forward", "encoded")
    totals = []
    for steps in (1, 3):
        options = {"model__freeze_towers": frozen, "rollout__prompts_per_step": 1, "run__max_steps": steps}
        settings = settings_for(path, tmp_path / str(steps), algorithm__name="ppo", **options)
        result = lightrft_like.train(settings, [low_ids], [{"prompt": "?", "image": make_media("image", 0)}])
        totals.append(dict(counts))
        counts.update(decoded=0, encoded=0)
    assert {key: totals[1][key] - totals[0][key] for key in counts} == {"decoded": 2, "encoded": 2 * passes}
    before, after = (Stock(folder).model.model for folder in (path, result.model_dir))
    assert torch.equal(flat(before.vision_tower.parameters()), flat(after.vision_tower.parameters())) == frozen
    assert not torch.equal(*(flat(model.multi_modal_projector.parameters()) for model in (before, after)))


@pytest.mark.parametrize("family", ["qwen3-vl", "qwen2.5-omni", "gemma3"])
def test_grpo_runs_on_mixed_rows_and_saves_a_loadable_model(media_model, tmp_path, family):
    rows = mixed_rows(FAMILIES[family][1])
    options = {"rollout__prompts_per_step": len(rows), "model__gradient_checkpointing": True}
    result = lightrft_like.train(settings_for(media_model(family), tmp_path, **options), [low_ids], rows, rows)
    assert max(line["logprob_gap"] for line in result.metrics[1:]) < 1e-5
    assert sorted({len(sample["media"]) for sample in trajectories(tmp_path)}) == [0, 1, 2]
    assert not torch.equal(*(Stock(path).logprobs(rows[0], [5]) for path in (result.model_dir, media_model(family))))


def test_sft_with_an_image_in_a_later_turn_equals_stock(media_model, tmp_path, gradients):
    path, images = media_model("qwen2.5-vl"), [make_media("image", 0), make_media("image", 1)]
    turns = ["<image>a?", "one", "and <image>?", "two"]
    row = {
        "messages": [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)],
        "images": images,
    }
    settings = settings_for(path, tmp_path, True, run__max_steps=1, data__rows_per_step=1)
    (line,) = lightrft_like.sft(settings, [row]).metrics
    stock = Stock(path)
    text = "<s>" + "".join(f"<|turn|>{m['role']}\n{m['content']}<|end|>\n" for m in row["messages"])
    text = text.replace("<image>", "<|vision_start|><|image_pad|><|vision_end|>")
    inputs = stock.processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")
    labels = torch.full_like(inputs["input_ids"], -100)
    for end in (inputs["input_ids"][0] == stock.processor.tokenizer.convert_tokens_to_ids("<|end|>")).nonzero()[1::2]:
        labels[0, end - 3 : end + 1] = inputs["input_ids"][0, end - 3 : end + 1]
    loss = stock.model(**inputs, labels=labels).loss
    loss.backward()
    assert (line["loss"], line["completion_tokens"]) == (pytest.approx(loss.item()), 8)
    assert relative_error(flat(gradients[0].values()), gradient(stock.model)) < 1e-4


def test_a_videos_frame_rate_reaches_the_positions(media_model):
    path, frames = media_model("qwen2.5-vl"), make_media("video", 0)
    dataset = dataset_of(
        path, [{"prompt": "?", "video": {"frames": frames, "fps": fps}} for fps in (1, 4)], media={"video_fps": 4}
    )
    actor, groups = actor_of(path), [dataset.group(row) for row in range(2)]
    assert [float(group.prompt.media["second_per_grid_ts"][0]) for group in groups] == [2, 0.5]
    for group, rollouts in zip(
        groups, generate(path, [g.prompt for g in groups], 1, actor, max_new_tokens=3), strict=True
    ):
        group.rollouts = rollouts
    sampled = flat(r.sampler_logprobs for r in rollouts_of(groups))
    assert torch.allclose(actor(groups)[0], sampled, atol=1e-5)
    assert not torch.allclose(sampled[:3], sampled[3:], atol=1e-4)


def test_processor_settings_take_effect_and_are_saved(media_model, tmp_path):
    path, rows = media_model("qwen2-vl"), [{"prompt": "?", "image": make_media("image", 2)}]
    lengths = []
    for name, settings in (("free", {}), ("small", {"max_pixels": 256})):
        lightrft_like.train(settings_for(path, tmp_path / name, model__processor_kwargs=settings), [low_ids], rows)
        lengths.append(len(trajectories(tmp_path / name)[0]["prompt_ids"]))
    assert lengths[0] - lengths[1] == 16 - 4
    assert len(dataset_of(str(tmp_path / "small/model"), rows).group(0).prompt.ids) == lengths[1]


def test_a_template_that_loses_the_media_is_refused(media_model, tmp_path):
    template = tmp_path / "text_only.jinja"
    template.write_text("{{ messages[0].content[-1].text }}")
    pretrained = Pretrained(ModelConfig(path=media_model("llava"), chat_template=str(template)))
    rows = [{"prompt": "?", "image": make_media("image", 0)}]
    dataset = Dataset("train", rows, encoding.Encoder(pretrained, DataConfig()), "prompts", None)
    with pytest.raises(UserError, match=r"row 1.*template"):
        validated(dataset)
