"""Real models cut to their first layers. Their steps are short, which makes every overhead show the more."""

import runpy
from pathlib import Path

import transformers

LAYERS, TOWER_LAYERS = 4, 2


def save_all(folder: Path) -> None:
    """As text/, video/ and audio/."""
    example = Path(__file__).parents[1] / "examples" / "spoken_digits" / "spoken_digits.py"
    runpy.run_path(str(example))["assemble"](folder / "joined")
    for name, path, kind in (
        ("text", "HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM),
        ("video", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", transformers.AutoModelForImageTextToText),
        ("audio", folder / "joined", transformers.Qwen2AudioForConditionalGeneration),
    ):
        config = transformers.AutoConfig.from_pretrained(path)
        config.get_text_config().num_hidden_layers = LAYERS
        if name == "video":
            config.vision_config.num_hidden_layers = TOWER_LAYERS
        kind.from_pretrained(path, config=config).save_pretrained(folder / name)
        transformers.AutoProcessor.from_pretrained(path).save_pretrained(folder / name)
