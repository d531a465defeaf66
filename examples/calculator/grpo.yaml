# GRPO on GSM8K with a calculator, for 8 GPUs. Qwen2.5's own chat template has tools.
model:
  path: Qwen/Qwen2.5-1.5B-Instruct
data:
  train: {path: openai/gsm8k, subset: main}
  eval: {path: openai/gsm8k, subset: main}
  system_prompt: Solve the problem step by step with the calculator, and put the final number in \boxed{}.
rewards: [math]
algorithm: {name: grpo, kl_coef: 0}
rollout:
  tools: [examples/calculator/arithmetic.py:calculator]
  max_turns: 8
  max_turn_tokens: 256
  max_new_tokens: 1536
  prompts_per_step: 64
  group_size: 8
optim: {learning_rate: 1.0e-6, warmup_steps: 10}
run: {output_dir: out/tools, max_steps: 300}
