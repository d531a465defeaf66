"""Models in the shapes of Qwen2.5, with random weights and a made-up tokenizer, so that nothing is downloaded."""

import random
import string
from typing import Any

import torch
import transformers as tf
from tokenizers import pre_tokenizers
from workloads import Row, chart

_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
TEXT = {
    "0.5B": (896, 4864, 24, 14, 2, 151936),
    "VL-3B": (2048, 11008, 36, 16, 2, 151936),
    "7B": (3584, 18944, 28, 28, 4, 152064),
}
_VISION = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}
_TINY_TEXT = 64, 96, 2, 2, 1, 512
_TINY_VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "fullatt_block_indexes": [1]}
_MARKS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>",
          "vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}  # fmt: skip
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}{% endif %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>{% endif %}"
)
PATCHES = 36 * 36  # of a chart


def save_model(name: str, folder: str, tiny: bool) -> None:
    text: dict[str, Any] = dict(zip(_KEYS, _TINY_TEXT if tiny else TEXT[name], strict=True))
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *_MARKS.values()]
    words = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]  # without merges, a letter is a token
    words += [f"w{index}" for index in range(text["vocab_size"] - len(words))]
    processor = tf.Qwen2Tokenizer({word: index for index, word in enumerate(words)}, [], eos_token=special[2])
    processor.add_tokens(special, special_tokens=True)
    processor.chat_template = _TEMPLATE
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 4096}
    rope = {"rope_type": "default", "rope_theta": 1e6}
    if "VL" in name:
        part = text["hidden_size"] // text["num_attention_heads"] // 16
        config = tf.Qwen2_5_VLConfig(
            text_config=text | {"rope_parameters": rope | {"mrope_section": [2 * part, 3 * part, 3 * part]}},
            vision_config=(_TINY_VISION if tiny else _VISION) | {"out_hidden_size": text["hidden_size"]},
            tie_word_embeddings=True,
            **{f"{key}_id": words.index(token) for key, token in _MARKS.items()},
        )
        images, videos = tf.Qwen2VLImageProcessor(), tf.Qwen2VLVideoProcessor()
        processor = tf.Qwen2_5_VLProcessor(images, processor, videos, chat_template=_TEMPLATE)
    else:
        config = tf.Qwen2Config(**text, rope_parameters=rope, tie_word_embeddings=name != "7B")
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = model_class(name).from_config(config, dtype=torch.bfloat16)
    # A random model would draw media placeholders, on which TRL's next forward pass fails.
    model.generation_config.suppress_tokens = [words.index(token) for token in _MARKS.values()]
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def model_class(name: str) -> Any:
    return tf.AutoModelForImageTextToText if "VL" in name else tf.AutoModelForCausalLM


def make_rows(name: str, count: int, tokens: int) -> list[Row]:
    rng = random.Random(0)
    texts = ("".join(rng.choices(string.ascii_letters, k=rng.randint(tokens // 2, tokens))) for _ in range(count))
    rows: list[Row] = [{"prompt": [{"role": "user", "content": text}]} for text in texts]
    return [row | {"image": chart(rng)} for row in rows] if "VL" in name else rows
