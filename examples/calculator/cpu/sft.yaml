model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data: {rows_per_step: 6}
optim: {learning_rate: 1.5e-4}
run: {max_steps: 16, save_every: 0}
