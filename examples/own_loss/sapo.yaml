# The quick start's task with a loss of your own. From the repository's root, on a CPU:
#   lightrft-like train --config examples/own_loss/sapo.yaml
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: examples/quickstart/train.csv
  eval: examples/quickstart/test.csv
rewards: [math]
algorithm:
  loss: examples/own_loss/sapo.py:sapo
  loss_kwargs: {tau_positive: 1.0, tau_negative: 1.05}
  kl_coef: 0
rollout: {prompts_per_step: 4, group_size: 8, max_new_tokens: 8}
# The ratio is 1 in a step's first update, so the gate only acts from the second on.
optim: {learning_rate: 1.0e-5, updates_per_step: 2}
run: {output_dir: out/sapo, max_steps: 10}
