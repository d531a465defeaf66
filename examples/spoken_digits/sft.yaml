model:
  path: out/spoken_digits/joined
data: {rows_per_step: 16}
optim: {learning_rate: 2.0e-4, warmup_steps: 4}
run: {max_steps: 30, save_every: 0}
