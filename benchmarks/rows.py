"""Seconds and memory to check a set of text rows, as JSONL and as Parquet: python benchmarks/rows.py [ROWS ...]"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil


def write_set(folder: Path, rows: int) -> None:
    import pyarrow.json
    import pyarrow.parquet

    with (folder / "rows.jsonl").open("w") as file:
        for row in range(rows):
            question = f"A shop has {row} apples, and sells half of what is left on each day. " * 3 + "How many remain?"
            print(json.dumps({"question": question, "answer": f"We halve it three times.\n#### {row / 8}"}), file=file)
    pyarrow.parquet.write_table(pyarrow.json.read_json(folder / "rows.jsonl"), folder / "rows.parquet")


def measure(path: str) -> None:
    from lightrft_like.config import DataConfig, ModelConfig
    from lightrft_like.data.dataset import Dataset
    from lightrft_like.data.encoding.encoder import Encoder
    from lightrft_like.data.pretrained import Pretrained
    from lightrft_like.data.validation import validate
    from lightrft_like.distributed import World

    def own_megabytes() -> float:
        memory = psutil.Process().memory_info()
        return (memory.rss - memory.shared) / 2**20

    encoder = Encoder(Pretrained(ModelConfig(path="HuggingFaceTB/SmolLM2-135M-Instruct")), DataConfig(train=path))
    before, start = own_megabytes(), time.process_time()
    dataset = Dataset("train", None, encoder, "prompts", 8000)
    validate(dataset, World(), lambda _: None)
    seconds = time.process_time() - start
    print(
        f"| {Path(path).suffix[1:]} | {len(dataset):,} | {seconds:.1f} | {own_megabytes() - before:.0f} |", flush=True
    )


if __name__ == "__main__":
    if sys.argv[1:] and not sys.argv[1].isdecimal():
        measure(sys.argv[1])
    else:
        print("| Format | Rows | CPU seconds | MB added |\n|---|---|---|---|", flush=True)
        for size in map(int, sys.argv[1:] or (100_000, 1_000_000)):
            with tempfile.TemporaryDirectory() as name:
                write_set(Path(name), size)
                for file in ("rows.jsonl", "rows.parquet"):
                    command = [sys.executable, __file__, Path(name, file)]
                    subprocess.run(command, check=True, env=os.environ | {"HF_DATASETS_CACHE": f"{name}/cache"})
