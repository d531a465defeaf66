model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: {path: openai/gsm8k, subset: main}
  eval: {path: openai/gsm8k, subset: main}
  system_prompt: Reason inside <think> </think> tags, and then put the final answer in \boxed{}.
  max_eval_rows: 8
rewards:
  - {name: math, weight: 0.9}
  - {name: think_format, weight: 0.1}
algorithm: {name: grpo, kl_coef: 0.01}
rollout: {prompts_per_step: 2, group_size: 8, max_new_tokens: 128}
optim: {learning_rate: 2.0e-6, updates_per_step: 2}
run: {output_dir: out/cpu/gsm8k, max_steps: 3}
