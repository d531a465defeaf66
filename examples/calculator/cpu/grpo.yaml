model:
  path: out/samples/calculator/model   # SmolLM2-135M after sft.yaml
data:
  train: out/samples/products
  eval: out/samples/products
rewards: [math]
algorithm: {name: grpo, kl_coef: 0}
rollout:
  tools: [examples/calculator/calculator.py:calculator]
  max_turns: 2
  max_turn_tokens: 20
  max_new_tokens: 56
  prompts_per_step: 4
  group_size: 6
  eval_temperature: 1.0
optim: {learning_rate: 2.0e-5}
run: {output_dir: out/cpu/tools, max_steps: 6, save_every: 0, eval_every: 0}
