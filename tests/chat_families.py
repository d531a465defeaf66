"""Tiny models with the real chat templates that the installed trl ships, and a token for each byte.

A family's special tokens are those that its template writes. Its stop tokens are listed here, as its files list them.
"""

import importlib.util
import re
from pathlib import Path

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from lightrft_like.config import DataConfig, ModelConfig
from lightrft_like.data.dataset import Dataset
from lightrft_like.data.encoding.encoder import Encoder
from lightrft_like.data.pretrained import Pretrained

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
# The others are trl's own edits of these.
ORIGINALS = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
# The start of a template's name: its stop tokens, with the tokenizer's EOS first.
_STOPS = {
    "qwen2_5_base": ["<|endoftext|>"],
    "qwen2_base": ["<|endoftext|>"],
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": [DEEPSEEK_END],
    "diffusion_gemma": ["<eos>", "<turn|>"],
    "gemma4": ["<eos>", "<turn|>", "<|tool_response>"],
    "gemma": ["<eos>", "<end_of_turn>"],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics": ["<end_of_utterance>"],
    "smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</s>", "</assistant>"],
    "llama3": ["<|eot_id|>", "<|eom_id|>"],
    "llava": ["</s>"],
    "mistral": ["</s>"],
    "tinyllama": ["</s>"],
    "muse": ["<|eot|>"],
    "olmo": ["<|endoftext|>", "<|im_end|>"],
    "phi3": ["<|endoftext|>", "<|end|>"],
    "phi4_mini": ["<|endoftext|>", "<|end|>"],
    "": ["<|im_end|>", "<|endoftext|>"],
}
_SPECIAL = re.compile(
    r'<\|[\w"]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|<(?:start|end)_of_\w+>|\[/?(?:INST|ARGS|THINK|[A-Z]+_[A-Z]+)\]'
)


def save(template, parent, width=32, weights=True):
    """Returns the model's folder."""
    folder = Path(parent, f"{template}-{width}-{weights}")
    if folder.exists():
        return str(folder)
    source = (FOLDER / f"{template}.jinja").read_text(encoding="utf-8")
    stops = next(tokens for start, tokens in _STOPS.items() if template.startswith(start))
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<pad>", "<s>", *stops, "<|box_end|>", "<|ref|>", *sorted(set(_SPECIAL.findall(source)))])
    tags = [tag for tag in ("<think>", "</think>", "<tool_call>", "</tool_call>") if tag in source]
    core.add_tokens([AddedToken(tag, special=False, normalized=False) for tag in tags])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token=stops[0], chat_template=source
    )
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=32768,
        pad_token_id=tokenizer.pad_token_id,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.convert_tokens_to_ids(stops),
    )
    torch.manual_seed(0)
    (transformers.LlamaForCausalLM(config) if weights else config).save_pretrained(folder)
    return str(folder)


def encoder_of(template, parent, **settings):
    return Encoder(Pretrained(ModelConfig(path=save(template, parent, weights=False))), DataConfig(**settings))


def group_of(encoder, row, task="supervised"):
    return Dataset("train", [row], encoder, task, None).group(0)


def segments(group):
    """For each of a group's sequences: its runs of ids, each with whether it is trained."""
    result = []
    for rollout in group.rollouts:
        ids = (rollout.context or group.prompt).ids + rollout.ids
        mask = [False] * (len(ids) - len(rollout.mask)) + rollout.mask.tolist()
        runs = []
        for token, trained in zip(ids, mask, strict=True):
            if not runs or runs[-1][1] != trained:
                runs.append(([], trained))
            runs[-1][0].append(token)
        result.append(runs)
    return result


def shown(encoder, group):
    """Each sequence as text, with what is trained between « and »."""
    decode = encoder.tokenizer.decode
    return ["".join(f"«{decode(ids)}»" if own else decode(ids) for ids, own in runs) for runs in segments(group)]
