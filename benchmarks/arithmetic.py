"""What a step must compute, and what the machine can."""

import time
from collections.abc import Callable

import torch
from workloads import Workload

from lightrft_like.config import ModelConfig
from lightrft_like.data.pretrained import Pretrained
from lightrft_like.models.loading import empty_model


def best_seconds(run: Callable[[], object], repeats: int = 20) -> float:
    def once() -> float:
        start = time.perf_counter()
        run()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    return min(once() for _ in range(repeats))


def matrix_rate() -> float:
    """FLOP/s of a large product: in bf16 on a GPU, and else in fp32."""
    size, device, dtype = (8192, "cuda", torch.bfloat16) if torch.cuda.is_available() else (2048, "cpu", torch.float32)
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    return 2 * size**3 / best_seconds(lambda: matrix @ matrix)


def bandwidth() -> float:
    """Bytes read per second."""
    values = torch.ones(2**28, device="cuda") if torch.cuda.is_available() else torch.ones(2**26)
    return values.nbytes / best_seconds(values.sum)


class Sizes:
    """A model's matrices: the decoder's, the head's, and a vision tower's."""

    def __init__(self, path: str) -> None:
        config = ModelConfig(path=path)
        model = empty_model(config, Pretrained(config))

        def weights(owner: torch.nn.Module) -> int:
            return sum(part.weight.numel() for part in owner.modules() if isinstance(part, torch.nn.Linear))

        self.text = model.config.get_text_config()
        self.body, self.head = weights(model.get_decoder()), model.get_output_embeddings().weight.numel()
        self.tower = weights(model.get_encoder("image")) if hasattr(model.config, "vision_config") else 0

    def forward(self, lengths: list[list[int]], patches: int = 0) -> tuple[float, float]:
        """FLOPs of one pass over groups: for their prompts and pictures, and for their responses.

        Attention within a tower is left out.
        """
        attention = 4 * self.text.num_hidden_layers * self.text.hidden_size  # per pair of tokens
        prompts = sum(2 * self.body * p + attention * p * p / 2 + 2 * self.tower * patches for p, *_ in lengths)
        responses = sum(
            2 * (self.body + self.head) * r + attention * r * (p + r / 2) for p, *own in lengths for r in own
        )
        return prompts, responses

    def step(self, work: Workload, lengths: list[list[int]], patches: int) -> float:
        """The least for a GRPO step: the update's three passes, the reference's, and the responses' in sampling."""
        prompts, responses = self.forward(lengths, patches)
        return (3 + bool(work.kl_coef)) * (prompts + responses) + responses

    def decoding_bytes(self, lengths: list[list[int]], itemsize: int) -> float:
        """The weights once for each token of the longest response, and each cached token whenever it is attended to."""
        text, longest = self.text, max(max(own) for _, *own in lengths)
        token = 2 * text.num_hidden_layers * text.hidden_size * text.num_key_value_heads // text.num_attention_heads
        cached = sum(p * max(own) + sum(r * r / 2 for r in own) for p, *own in lengths)
        return itemsize * (longest * (self.body + self.head) + token * cached)
