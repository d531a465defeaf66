"""Tiny models with random weights, and a tokenizer for them. Nothing here needs the network."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

PAD, BOS, EOS, END = "<pad>", "<s>", "</s>", "<|end|>"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
_WINDOW = {"sliding_window": 5}
# name: (model type, settings, whether prompts can be shared)
ARCHITECTURES = {
    # Heads of 16 take the CPU kernel for attention, and those of 8 take torch's.
    "llama-tied": ("llama", {**_SIZES, "head_dim": 16, "tie_word_embeddings": True}, True),
    "gpt2-learned-positions": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512}, True),
    "mistral-window": ("mistral", {**_SIZES, **_WINDOW}, True),
    "gemma2-softcap": (
        "gemma2",
        {**_SIZES, **_WINDOW, "head_dim": 8, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
        True,
    ),
    "mixtral-experts": ("mixtral", {**_SIZES, "num_local_experts": 4, "router_jitter_noise": 0.5}, True),
    "cohere-logit-scale": ("cohere", {**_SIZES, "logit_scale": 0.3}, True),
    "phi-head-bias": ("phi", {**_SIZES, "resid_pdrop": 0.5, "attention_dropout": 0.5}, True),
    "phimoe-window-in-mask": ("phimoe", {**_SIZES, **_WINDOW, "num_local_experts": 4}, True),
    "gpt-oss-sinks": ("gpt_oss", {**_SIZES, **_WINDOW, "head_dim": 8, "num_local_experts": 4}, True),
    "llama4-chunks": (
        "llama4_text",
        {**_SIZES, "head_dim": 8, "attention_chunk_size": 6, "intermediate_size_mlp": 48, "num_local_experts": 2,
         "no_rope_layers": [1, 0], "floor_scale": 16},
        True,
    ),
    "phi3-longrope": (
        "phi3",
        {**_SIZES, "original_max_position_embeddings": 16,
         "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4,
                             "long_factor": [4.0] * 4, "original_max_position_embeddings": 16}},
        True,
    ),
    "mamba-recurrent": ("mamba", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}, False),
    "lfm2-hybrid": ("lfm2", {**_SIZES, "layer_types": ["conv", "full_attention"], "block_multiple_of": 8}, False),
    "rwkv-recurrent": ("rwkv", {"hidden_size": 32, "num_hidden_layers": 2, "rescale_every": 0}, False),
    "bloom-alibi": ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4}, False),
}  # fmt: skip


def make_tokenizer(extra=(), **options):
    """A token per byte. It adds a BOS, and so does its template."""
    pieces = [PAD, BOS, EOS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 1)])
    core.add_special_tokens([PAD, BOS, EOS, "<|turn|>", END, "<think>", "</think>", *extra])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token=PAD, bos_token=BOS, eos_token=EOS, **options
    )
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def randomise(model, seed=0, scale=0.15):
    """Stock initial weights are so small that attention is uniform, and a wrong mask or position would not show."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn(parameter.shape, generator=generator) * scale
    return model


def save_text_model(folder, architecture="llama-tied", random=True, generation=None, **changes):
    kind, settings, _ = ARCHITECTURES[architecture]
    tokenizer = make_tokenizer()
    ids = {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **{**ids, **settings, **changes})
    )
    model.generation_config.update(eos_token_id=[2, tokenizer.convert_tokens_to_ids(END)], **(generation or {}))
    (randomise(model) if random else model).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_t5(folder):
    """Its tokenizer ends a text with EOS, as T5's does, and has no chat template."""
    tokenizer = make_tokenizer()
    tokenizer.chat_template = None
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {EOS}", special_tokens=[(EOS, 2)]
    )
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "vocab_size": len(tokenizer)}
    torch.manual_seed(0)
    config = transformers.T5Config(pad_token_id=0, eos_token_id=2, decoder_start_token_id=0, **sizes)
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
