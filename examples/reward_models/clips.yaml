model:
  path: out/spoken_digits/joined
  freeze_towers: true
data: {rows_per_step: 16}
reward_model: {layer: 4, pooling: attention}
optim: {learning_rate: 5.0e-4, warmup_steps: 5, schedule: linear}
run: {max_steps: 150, save_every: 0, eval_every: 50}
