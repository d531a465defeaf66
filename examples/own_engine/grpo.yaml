model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: examples/quickstart/train.csv
rewards: [math]
algorithm: {name: grpo, kl_coef: 0}
rollout:
  engine: examples/own_engine/engine.py:GenerateEngine
  engine_options: {attention: sdpa}
  prompts_per_step: 4
  group_size: 8
  max_new_tokens: 8
optim: {learning_rate: 2.0e-5}
run: {output_dir: out/own_engine, max_steps: 5}
