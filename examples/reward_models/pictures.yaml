# A scalar reward model for generated images, on HPDv3 (MizzenAI/HPDv3), for 8 GPUs.
model:
  path: Qwen/Qwen2.5-VL-7B-Instruct
  processor_kwargs: {max_pixels: 282240}
  freeze_towers: true
  gradient_checkpointing: true
data:
  train: data/HPDv3/train.json   # prompt, path1 (the winner), path2; with the images beside it
  eval: data/HPDv3/test.json
  drop_invalid: true             # rows whose images are missing
  instruction: "Rate this image for its quality, and for how well it shows: {prompt}"
  rows_per_step: 32
  max_eval_rows: 2000
optim: {learning_rate: 1.0e-5, weight_decay: 1.0e-4, warmup_steps: 100, schedule: cosine}
run: {output_dir: out/reward_models/pictures, max_steps: 5000, save_every: 500, eval_every: 500}
