model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: examples/quickstart/train.csv
  eval: examples/quickstart/test.csv
rewards: [math]
algorithm: {name: grpo, kl_coef: 0}
rollout: {prompts_per_step: 4, group_size: 8, max_new_tokens: 8}
optim: {learning_rate: 2.0e-5}
run: {output_dir: out/quickstart, max_steps: 10}
