model:
  path: out/samples/audio_model   # of Qwen2-Audio's class: whisper-tiny's encoder joined to SmolLM2-135M
  freeze_towers: true
data:
  train: out/samples/audio_alpaca
  eval: out/samples/audio_alpaca
  rows_per_step: 16
reward_model: {layer: 4, pooling: attention}
optim: {learning_rate: 5.0e-4, warmup_steps: 5, schedule: linear}
run: {output_dir: out/cpu/reward_models/clips, max_steps: 20, save_every: 0, eval_every: 50}
