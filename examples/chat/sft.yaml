# Fine-tuning on the dialogues of Capybara, for 8 GPUs.
model:
  path: Qwen/Qwen2.5-1.5B-Instruct
data:
  train: trl-lib/Capybara   # messages
  eval: trl-lib/Capybara
  rows_per_step: 64
optim: {learning_rate: 1.0e-5, warmup_steps: 10, schedule: cosine}
run: {output_dir: out/chat, save_every: 100, eval_every: 50}
