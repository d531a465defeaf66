"""Seconds and memory from naming an image set to having its first prompt, at two sizes and in two formats."""

import io
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import datasets
import psutil
from PIL import Image


def write_set(folder: Path, rows: int) -> None:
    """Every row has a file of its own, and in parquet its own bytes."""
    buffer = io.BytesIO()
    Image.frombytes("RGB", (96, 96), random.randbytes(3 * 96 * 96)).save(buffer, "JPEG")
    pictures = [buffer.getvalue() + random.randbytes(8) for _ in range(rows)]
    records = [{"prompt": f"<image>What is item {row}?", "answer": "1", "image": f"{row}.jpg"} for row in range(rows)]
    for record, picture in zip(records, pictures, strict=True):
        (folder / record["image"]).write_bytes(picture)
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, records)))
    embedded = [record | {"image": {"bytes": picture}} for record, picture in zip(records, pictures, strict=True)]
    datasets.Dataset.from_list(embedded).to_parquet(folder / "rows.parquet", batch_size=1000)


def measure(path: str) -> None:
    from lightrft_like.config import DataConfig, ModelConfig
    from lightrft_like.data.dataset import Dataset
    from lightrft_like.data.encoding.encoder import Encoder
    from lightrft_like.data.pretrained import Pretrained
    from lightrft_like.data.validation import validate
    from lightrft_like.distributed import World

    model = ModelConfig(path="HuggingFaceTB/SmolVLM-256M-Instruct", processor_kwargs={"do_image_splitting": False})
    encoder, start = Encoder(Pretrained(model), DataConfig(train=path)), time.perf_counter()
    dataset = Dataset("train", None, encoder, False, 8000)
    validate(dataset, World(), lambda _: None)
    dataset.group(0)
    seconds, memory = time.perf_counter() - start, psutil.Process().memory_info()
    own, mapped = (memory.rss - memory.shared) / 2**20, memory.shared / 2**20
    print(f"| {Path(path).suffix[1:]} | {len(dataset):,} | {seconds:.1f} | {own:.0f} | {mapped:.0f} |")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1])
    else:
        print("| Format | Rows | Seconds | Own MB | Mapped MB |\n|---|---|---|---|---|", flush=True)
        for size in (10_000, 100_000):
            with tempfile.TemporaryDirectory() as name:
                write_set(Path(name), size)
                for file in ("rows.jsonl", "rows.parquet"):
                    command = [sys.executable, __file__, Path(name, file)]
                    subprocess.run(command, check=True, env=os.environ | {"HF_DATASETS_CACHE": f"{name}/cache"})
