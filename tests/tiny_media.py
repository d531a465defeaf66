"""Tiny vision- and audio-language models, each with its family's real processor class."""

import numpy as np
import tiny
import torch
import transformers as tf
from PIL import Image

_TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2,
         "num_key_value_heads": 1, "max_position_embeddings": 2048, "pad_token_id": 0, "bos_token_id": 1,
         "eos_token_id": 2}  # fmt: skip
_VIT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2,
        "image_size": 16, "patch_size": 4}  # fmt: skip
_QWEN_VIT = {"depth": 2, "num_heads": 2, "patch_size": 4, "hidden_size": 16, "intermediate_size": 24,
             "out_hidden_size": 32, "window_size": 16, "fullatt_block_indexes": [1]}  # fmt: skip
_WHISPER = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 24, "num_mel_bins": 16}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
_QWEN_SIZES = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1536}}
_VISION_MARKS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>",
                 "vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}  # fmt: skip
_AUDIO_MARKS = {"audio_token": "<|AUDIO|>", "audio_bos_token": "<|audio_bos|>", "audio_eos_token": "<|audio_eos|>"}
_QWEN_PARTS = {
    "image": "<|vision_start|><|image_pad|><|vision_end|>",
    "video": "<|vision_start|><|video_pad|><|vision_end|>",
}
_AUDIO_PART = {"audio": "<|audio_bos|><|AUDIO|><|audio_eos|>"}


def _kit(marks, parts):
    """The processor's shared arguments, the text model's settings, and the ids of the marks."""
    tokenizer = tiny.make_tokenizer(marks.values(), extra_special_tokens=marks)
    typed = "{% for p in m.content %}{{ p.text if p.type == 'text' else " + repr(parts) + "[p.type] }}{% endfor %}"
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in marks.items()}
    shared = {"tokenizer": tokenizer, "chat_template": tiny.TEMPLATE.replace("{{ m.content }}", typed)}
    return shared, {**_TEXT, "vocab_size": len(tokenizer)}, ids


def _qwen(prefix, vision, text_changes=(), sizes=_QWEN_SIZES):
    shared, text, ids = _kit(_VISION_MARKS, _QWEN_PARTS)
    videos = tf.Qwen3VLVideoProcessor if prefix == "Qwen3VL" else tf.Qwen2VLVideoProcessor
    # As in the published models. vLLM normalises video by the image processor's numbers.
    sizes = sizes | ({"image_mean": [0.5] * 3, "image_std": [0.5] * 3} if prefix == "Qwen3VL" else {})
    processor = getattr(tf, f"{prefix}Processor")(
        image_processor=tf.Qwen2VLImageProcessor(**sizes), video_processor=videos(**sizes), **shared
    )
    config = getattr(tf, f"{prefix}Config")(
        text_config={**text, **_MROPE, **dict(text_changes)}, vision_config=vision, **ids
    )
    return getattr(tf, f"{prefix}ForConditionalGeneration")(config), processor


def _smol(prefix):
    marks = {"image_token": "<image>", "video_token": "<video>", "fake_image_token": "<fake_token_around_image>",
             "global_image_token": "<global-img>"}  # fmt: skip
    shared, text, ids = _kit(marks, {"image": "<image>", "video": "<video>"})
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    if prefix == "SmolVLM":
        shared["video_processor"] = tf.SmolVLMVideoProcessor(**sizes)
    images = getattr(tf, f"{prefix}ImageProcessor")(**sizes)
    processor = getattr(tf, f"{prefix}Processor")(image_processor=images, image_seq_len=4, **shared)
    text = {**text, "model_type": "llama", "vocab_size": len(processor.tokenizer)}
    config = getattr(tf, f"{prefix}Config")(
        text_config=text, vision_config=_VIT, image_token_id=ids["image_token_id"], scale_factor=2, pad_token_id=0
    )
    return getattr(tf, f"{prefix}ForConditionalGeneration")(config), processor


def _llava(text_model=(("model_type", "llama"),)):
    shared, text, ids = _kit({"image_token": "<image>"}, {"image": "<image>"})
    images = tf.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    selection = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = tf.LlavaProcessor(image_processor=images, patch_size=4, **selection, **shared)
    config = tf.LlavaConfig(
        text_config={**text, **dict(text_model)},
        vision_config={**_VIT, "model_type": "clip_vision_model"},
        image_token_index=ids["image_token_id"],
    )
    return tf.LlavaForConditionalGeneration(config), processor


def _gemma3():
    marks = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    shared, text, ids = _kit(marks, {"image": "<start_of_image>"})
    images = tf.Gemma3ImageProcessor(size={"height": 16, "width": 16})
    text |= {"head_dim": 16, "sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
    indices = {name.replace("_id", "_index"): value for name, value in ids.items()}
    config = tf.Gemma3Config(text_config=text, vision_config=_VIT, mm_tokens_per_image=4, **indices)
    return tf.Gemma3ForConditionalGeneration(config), tf.Gemma3Processor(images, image_seq_length=4, **shared)


def _qwen2_audio(seconds=2):
    shared, text, ids = _kit(_AUDIO_MARKS, _AUDIO_PART)
    processor = tf.Qwen2AudioProcessor(tf.WhisperFeatureExtractor(feature_size=16, chunk_length=seconds), **shared)
    config = tf.Qwen2AudioConfig(
        text_config={**text, "model_type": "qwen2"},
        audio_config={**_WHISPER, "max_source_positions": 50 * seconds},
        audio_token_index=ids["audio_token_id"],
    )
    return tf.Qwen2AudioForConditionalGeneration(config), processor


def _omni():
    marks = {
        **_VISION_MARKS,
        **_AUDIO_MARKS,
        "vision_bos_token": "<|vision_start|>",
        "vision_eos_token": "<|vision_end|>",
    }
    shared, text, ids = _kit(marks, _QWEN_PARTS | _AUDIO_PART)
    processor = tf.Qwen2_5OmniProcessor(
        image_processor=tf.Qwen2VLImageProcessor(**_QWEN_SIZES),
        video_processor=tf.Qwen2VLVideoProcessor(**_QWEN_SIZES),
        feature_extractor=tf.WhisperFeatureExtractor(feature_size=16, chunk_length=2),
        **shared,
    )
    config = tf.Qwen2_5OmniThinkerConfig(
        text_config={**text, **_MROPE},
        vision_config=_QWEN_VIT,
        audio_config={**_WHISPER, "output_dim": 32, "n_window": 10},
        audio_start_token_id=ids["audio_bos_token_id"],
        audio_end_token_id=ids["audio_eos_token_id"],
        vision_start_token_id=ids["vision_start_token_id"],
        **{f"{kind}_token_index": ids[f"{kind}_token_id"] for kind in ("image", "video", "audio")},
    )
    return tf.Qwen2_5OmniThinkerForConditionalGeneration(config), processor


_QWEN3_VIT = {**_QWEN_VIT, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
_QWEN3_TEXT = {"head_dim": 16, "rope_parameters": {**_MROPE["rope_parameters"], "mrope_interleaved": True}}
_HYBRID = {"model_type": "lfm2", "layer_types": ["conv", "full_attention"], "block_multiple_of": 8}
# name: (builder, the kinds of media it takes)
FAMILIES = {
    "qwen2-vl": (lambda: _qwen("Qwen2VL", {**_QWEN_VIT, "embed_dim": 16, "hidden_size": 32}), ("image", "video")),
    "qwen2.5-vl": (lambda: _qwen("Qwen2_5_VL", _QWEN_VIT), ("image", "video")),
    "qwen3-vl": (lambda: _qwen("Qwen3VL", _QWEN3_VIT, _QWEN3_TEXT), ("image", "video")),
    "smolvlm": (lambda: _smol("Idefics3"), ("image",)),
    "smolvlm2": (lambda: _smol("SmolVLM"), ("image", "video")),
    "llava": (_llava, ("image",)),
    "llava-recurrent": (lambda: _llava(_HYBRID), ("image",)),
    "gemma3": (_gemma3, ("image",)),
    "qwen2-audio": (_qwen2_audio, ("audio",)),
    "qwen2.5-omni": (_omni, ("image", "audio")),
}


# With the head and patch sizes that the engines need, and with more outputs than the tokenizer has ids.
_WIDE_TEXT = {"hidden_size": 128, "intermediate_size": 64, "vocab_size": 320,
              "rope_parameters": {**_MROPE["rope_parameters"], "mrope_section": [8, 12, 12]}}  # fmt: skip
_WIDE_VIT = {**_QWEN_VIT, "hidden_size": 128, "out_hidden_size": 128, "intermediate_size": 64, "patch_size": 14,
             "window_size": 56}  # fmt: skip
_WIDE_SIZES = {"patch_size": 14, "size": {"shortest_edge": 6000, "longest_edge": 20000}}

_FOR_ENGINES = {
    "qwen2.5-vl-wide": lambda: _qwen("Qwen2_5_VL", _WIDE_VIT, _WIDE_TEXT, _WIDE_SIZES),
    "qwen2-audio-30s": lambda: _qwen2_audio(30),
}


def save_media_model(folder, family):
    torch.manual_seed(0)
    wide = family == "qwen2.5-vl-wide"
    model, processor = (_FOR_ENGINES.get(family) or FAMILIES[family][0])()
    model.generation_config.eos_token_id = [2, processor.tokenizer.convert_tokens_to_ids(tiny.END)]
    tiny.randomise(model, scale=0.08 if wide else 0.15).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def make_media(kind, seed):
    """Each has another shape."""
    random = np.random.default_rng(seed)
    if kind == "audio":
        return {"array": random.uniform(-1, 1, 3000 + 1700 * seed).astype(np.float32), "sampling_rate": 16000}
    if kind == "video":
        return random.integers(0, 256, (4, 16, 24, 3), np.uint8)
    return Image.fromarray(random.integers(0, 256, (16 + 8 * (seed % 3), 32 - 8 * (seed % 2), 3), np.uint8))


def mixed_rows(kinds):
    """Rows with 2, 0 and 1 items of each kind, and one with all kinds together."""
    rows = []
    for kind in kinds:
        rows.append({"prompt": f"a<{kind}>b<{kind}>c?", f"{kind}s": [make_media(kind, 0), make_media(kind, 1)]})
        rows.append({"prompt": f"no {kind}?"})
        rows.append({"prompt": f"<{kind}>what?", f"{kind}s": [make_media(kind, 2)]})
    if "audio" in kinds and len(kinds) > 1:
        rows.append({"prompt": "".join(f"<{kind}>" for kind in kinds), **{f"{k}s": [make_media(k, 3)] for k in kinds}})
    return rows
