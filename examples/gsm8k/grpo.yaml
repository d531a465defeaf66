# GRPO on GSM8K, at a size that a CPU can run.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: {path: openai/gsm8k, subset: main}
  eval: {path: openai/gsm8k, subset: main}
  system_prompt: Solve the problem step by step, and put the final number in \boxed{}.
  max_eval_rows: 32
rewards: [math]
algorithm: {name: grpo}
rollout: {prompts_per_step: 4, group_size: 8, max_new_tokens: 192}
optim: {learning_rate: 2.0e-6}
run: {output_dir: out/gsm8k, max_steps: 100}
