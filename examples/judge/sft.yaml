# A judge of generated images learns from the critiques of CodeGoat24/ImageGen-CoT-Reward-5K, on 8 GPUs.
model:
  path: Qwen/Qwen2.5-VL-7B-Instruct
  processor_kwargs: {max_pixels: 282240}
  freeze_towers: true
  gradient_checkpointing: true
data:
  train: data/ImageGen-CoT-Reward-5K/train_data.json   # images, conversations; with the images beside it
  judge: true
  rows_per_step: 16
optim: {learning_rate: 1.0e-5, weight_decay: 1.0e-4, warmup_steps: 20, schedule: cosine}
strategy: {name: fsdp}
run: {output_dir: out/judge/sft, max_steps: 1000, save_every: 200}
