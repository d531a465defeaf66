"""Give SmolLM2-135M ears: join whisper-tiny's encoder to it, warm it up with `sft`, then improve it with GRPO.

The data is the Free Spoken Digit Dataset (github.com/Jakobovski/free-spoken-digit-dataset, CC BY-SA 4.0).
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers

import lightrft_like

SECONDS = 3  # Whisper's window is 30, nearly all of which would be padding here
MARKS = {"audio_token": "<|AUDIO|>", "audio_bos_token": "<|audio_bos|>", "audio_eos_token": "<|audio_eos|>"}
TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|audio_bos|><|AUDIO|><|audio_eos|>' }}{% endfor %}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
)


def assemble(folder: Path) -> None:
    """Qwen2-Audio's class is a Whisper encoder, a linear projector and any language model."""
    torch.manual_seed(0)
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, extra_special_tokens=MARKS)
    text = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text.resize_token_embeddings(len(tokenizer))
    ears = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    sizes = ("d_model", "encoder_layers", "encoder_attention_heads", "encoder_ffn_dim", "num_mel_bins")
    audio = {size: getattr(ears.config, size) for size in sizes} | {"max_source_positions": 50 * SECONDS}
    model = transformers.Qwen2AudioForConditionalGeneration(
        transformers.Qwen2AudioConfig(
            audio_config=audio, text_config=text.config, audio_token_index=tokenizer.audio_token_id
        )
    )
    positions = {"embed_positions.weight": ears.embed_positions.weight[: 50 * SECONDS]}
    model.get_encoder("audio").load_state_dict(ears.state_dict() | positions)
    model.get_decoder().load_state_dict(text.model.state_dict())
    model.get_output_embeddings().load_state_dict(text.lm_head.state_dict())
    # Whisper's states are six times the size of the word embeddings, and would drown the text at first.
    model.model.multi_modal_projector.linear.weight.data *= 0.1
    model.generation_config = text.generation_config
    model.save_pretrained(folder)
    features = transformers.WhisperFeatureExtractor(feature_size=80, chunk_length=SECONDS)
    transformers.Qwen2AudioProcessor(features, tokenizer, chat_template=TEMPLATE).save_pretrained(folder)


def read_rows(recordings: Path) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Files are named digit_speaker_take.wav, and takes 0 to 4 are the set's test split."""
    train, test = [], []
    for path in sorted(recordings.glob("*.wav")):
        digit, _, take = path.stem.split("_")
        (test if int(take) < 5 else train).append({"prompt": "Digit:", "audio": path.resolve(), "answer": digit})
    return train, test


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, help="the data set's recordings/ folder")
    parser.add_argument("--output-dir", type=Path, default=Path("out/spoken_digits"))
    options = parser.parse_args()
    train, test = read_rows(options.recordings)

    def stage(name: str, model: Path) -> lightrft_like.Config:
        overrides = {"model.path": str(model), "run.output_dir": str(options.output_dir / name)}
        return lightrft_like.load_config(Path(__file__).with_name(f"{name}.yaml"), overrides)

    assemble(options.output_dir / "joined")
    warmed = lightrft_like.sft(stage("sft", options.output_dir / "joined"), train)
    metrics = lightrft_like.train(stage("grpo", warmed.model_dir), data=train, eval_data=test).metrics
    print(f"Test accuracy: {metrics[0]['eval/reward']:.1%} after sft, {metrics[-1]['eval/reward']:.1%} after GRPO.")


if __name__ == "__main__":
    main()
