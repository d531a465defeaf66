from task import brevity, correctness, dataset
from trl import GRPOConfig, GRPOTrainer

config = GRPOConfig(
    output_dir="out/with_trl",
    max_steps=8,
    per_device_train_batch_size=16,
    num_generations=8,
    max_completion_length=12,
    optim="adamw_8bit",
    learning_rate=1e-5,
    lr_scheduler_type="cosine",
    warmup_steps=2,
    logging_steps=1,
    use_cpu=True,
    bf16=False,
)
trainer = GRPOTrainer(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    args=config,
    reward_funcs=[correctness, brevity],
    train_dataset=dataset,
)
trainer.train()
trainer.save_model()
