model:
  path: out/spoken_digits/joined
  freeze_towers: true
data: {rows_per_step: 16}
optim: {learning_rate: 3.0e-4, warmup_steps: 4}
run: {max_steps: 57, save_every: 0}
