"""PPO makes GPT-2 continue film reviews more positively, as judged by a DistilBERT classifier."""

import argparse
import itertools
import random
from pathlib import Path

from transformers import pipeline

import lightrft_like

SUBJECTS = ["film", "movie", "plot", "acting", "script", "ending", "story", "cast", "music", "show", "book", "series"]
OPENINGS = ["The {} was", "I thought the {}", "Honestly, this {}", "Overall the {}", "My review: the {}", "This {} is",
            "To me the {}", "In the end the {}", "Critics say the {}", "Frankly, the {}"]  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output-dir", default="out/sentiment")
    config = lightrft_like.load_config(
        Path(__file__).with_name("ppo.yaml"), {"run.output_dir": parser.parse_args().output_dir}
    )
    classifier = pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")

    def sentiment(prompts: list[str], completions: list[str], **_: object) -> list[float]:
        verdicts = classifier([p + c for p, c in zip(prompts, completions, strict=True)], batch_size=32)
        return [v["score"] if v["label"] == "POSITIVE" else 1 - v["score"] for v in verdicts]

    rows = [{"prompt": opening.format(subject)} for opening, subject in itertools.product(OPENINGS, SUBJECTS)]
    random.Random(0).shuffle(rows)
    metrics = lightrft_like.train(config, rewards=[sentiment], data=rows[40:], eval_data=rows[:40]).metrics
    print(f"Held-out sentiment: {metrics[0]['eval/reward']:.2f} before, {metrics[-1]['eval/reward']:.2f} after.")
    print(f"KL per token, target {config.algorithm.kl_target}:")
    for line in metrics[5::5]:
        print(f"  step {line['step']:3}  kl {line['kl']:.3f}  coefficient {line['kl_coef']:.4f}")


if __name__ == "__main__":
    main()
