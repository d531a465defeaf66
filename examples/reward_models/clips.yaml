# A scalar reward model for generated audio, on Audio-Alpaca, for 8 GPUs.
model:
  path: Qwen/Qwen2-Audio-7B-Instruct
  freeze_towers: true
  gradient_checkpointing: true
data:
  train: declare-lab/audio-alpaca   # prompt, chosen, rejected
  instruction: "Rate how well this audio matches: {prompt}"
  rows_per_step: 32
reward_model: {pooling: attention}
optim: {learning_rate: 1.0e-5, weight_decay: 1.0e-4, warmup_steps: 30, schedule: cosine}
run: {output_dir: out/reward_models/clips, save_every: 100}
