"""TRL's side of a workload, at the fastest settings known for it: no checkpointing and, on a CPU, fp32."""

import time
from typing import Any

import datasets
import torch
import transformers
import trl
from workloads import LEARNING_RATE, Row, Workload, noise

CUDA = torch.cuda.is_available()


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if CUDA:
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())

    on_train_begin = on_step_end


def run(work: Workload, rows: list[Row], folder: str, **options: Any) -> list[dict[str, Any]]:
    """Each step's seconds and, online, its completion tokens. `options` are TRL's."""
    clock, tokens = Clock(), []
    samples = work.prompts * (work.group if work.online else 1)
    common = {
        "output_dir": f"{folder}/run", "learning_rate": LEARNING_RATE, "seed": 0, "bf16": CUDA, "use_cpu": not CUDA,
        "per_device_train_batch_size": work.micro_batch, "gradient_accumulation_steps": samples // work.micro_batch,
        "save_strategy": "no", "report_to": "none", "disable_tqdm": True, **options,
    }  # fmt: skip
    if work.trainer != "ppo":
        common |= {"max_steps": work.steps, "activation_checkpointing": False}
    make = {"grpo": _grpo, "ppo": _ppo}.get(work.trainer, _offline)
    trainer = make(work, rows, folder, common, tokens)
    trainer.callback_handler.add_callback(clock)
    trainer.train()
    seconds = [end - start for start, end in zip(clock.times, clock.times[1:], strict=False)]
    return [
        {"step_seconds": own, "completion_tokens": n}
        for own, n in zip(seconds, tokens or [0] * len(seconds), strict=True)
    ]


def _grpo(work: Workload, rows: list[Row], _: str, common: dict[str, Any], tokens: list[int]) -> Any:
    def counted(completion_ids: list[list[int]], **_: Any) -> list[float]:
        tokens.append(sum(map(len, completion_ids)))
        return noise(completion_ids)

    settings = trl.GRPOConfig(
        beta=work.kl_coef, shuffle_dataset=False, num_generations=work.group, max_completion_length=work.new_tokens,
        **common,
    )  # fmt: skip
    options = {"padding_side": "left", **(work.processor_kwargs or {})}
    extras = {"processing_class": transformers.AutoProcessor.from_pretrained(work.model, **options)}
    if work.lora_rank:
        import peft

        extras["peft_config"] = peft.LoraConfig(r=work.lora_rank, target_modules="all-linear")
    return trl.GRPOTrainer(work.model, counted, settings, datasets.Dataset.from_list(rows), **extras)


def _ppo(work: Workload, rows: list[Row], folder: str, common: dict[str, Any], tokens: list[int]) -> Any:
    """It has no groups, so each prompt is given as often as a group has samples."""
    from trl.experimental import ppo

    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model, padding_side="left", pad_token="<empty_output>")
    ids = [tokenizer.apply_chat_template(r["prompt"], add_generation_prompt=True)["input_ids"] for r in rows]
    data = datasets.Dataset.from_dict({"input_ids": [own for own in ids for _ in range(work.group)]})
    settings = ppo.PPOConfig(
        total_episodes=len(data), response_length=work.new_tokens, kl_coef=work.kl_coef, temperature=1.0,
        num_ppo_epochs=1, num_sample_generations=0, stop_token="eos", gradient_checkpointing=False, **common,
    )  # fmt: skip
    policy, reference = (transformers.AutoModelForCausalLM.from_pretrained(work.model, dtype="float32") for _ in "pr")
    kind = transformers.AutoModelForSequenceClassification
    scorer, critic = (kind.from_pretrained(f"{folder}/scorer") for _ in "sc")
    cut = ppo.ppo_trainer.truncate_response

    def counted(stop: int, pad: int, responses: torch.Tensor) -> torch.Tensor:
        tokens.append(int(((kept := cut(stop, pad, responses)) != pad).sum()))
        return kept

    ppo.ppo_trainer.truncate_response = counted
    return ppo.PPOTrainer(settings, tokenizer, policy, reference, scorer, data, critic, eval_dataset=data)


def _offline(work: Workload, rows: list[Row], _: str, common: dict[str, Any], __: list[int]) -> Any:
    name = {"sft": "SFT", "dpo": "DPO", "reward": "Reward"}[work.trainer]
    settings = getattr(trl, f"{name}Config")(max_length=None, train_sampling_strategy="sequential", **common)
    return getattr(trl, f"{name}Trainer")(work.model, args=settings, train_dataset=datasets.Dataset.from_list(rows))
