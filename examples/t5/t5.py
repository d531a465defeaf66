"""GRPO or PPO teaches FLAN-T5-small, an encoder-decoder model, the demo's task. Runs on a laptop's CPU."""

import argparse
import runpy
from pathlib import Path

import lightrft_like

HERE = Path(__file__).parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm", choices=["grpo", "ppo"])
    parser.add_argument("--output-dir", type=Path, default=Path("out/t5"))
    given = parser.parse_args()
    overrides = {"algorithm.name": given.algorithm, "run.output_dir": str(given.output_dir / given.algorithm)}
    rows = runpy.run_path(str(HERE.parent / "demo" / "demo.py"))["make_rows"]()
    config = lightrft_like.load_config(HERE / "t5.yaml", overrides)
    metrics = lightrft_like.train(config, data=rows[100:], eval_data=rows[:100]).metrics
    print(f"Held-out accuracy: {metrics[0]['eval/reward']:.0%} before, {metrics[-1]['eval/reward']:.0%} after.")
    print(f"Largest log-prob gap: {max(line['logprob_gap'] for line in metrics[1:]):.1g}")


if __name__ == "__main__":
    main()
