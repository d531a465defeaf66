model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: out/samples/dialogues
  eval: out/samples/dialogues
  rows_per_step: 4
optim: {learning_rate: 1.0e-4, schedule: cosine}
run: {output_dir: out/cpu/chat, max_steps: 6}
