# GRPO on GSM8K, for 8 GPUs.
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
data:
  train: {path: openai/gsm8k, subset: main}
  eval: {path: openai/gsm8k, subset: main}
  system_prompt: Reason inside <think> </think> tags, and then put the final answer in \boxed{}.
rewards:
  - {name: math, weight: 0.9}
  - {name: think_format, weight: 0.1}
algorithm: {name: grpo, kl_coef: 0.01}
rollout: {prompts_per_step: 128, group_size: 8, max_new_tokens: 1024}
optim: {learning_rate: 1.0e-6, warmup_steps: 10, weight_decay: 0.01, updates_per_step: 4}
run: {output_dir: out/gsm8k, max_steps: 300}
