# PPO on Geometry3K, for 8 GPUs.
model:
  path: Qwen/Qwen2.5-VL-7B-Instruct
  processor_kwargs: {max_pixels: 282240}
  freeze_towers: true
  gradient_checkpointing: true
data:
  train: hiyouga/geometry3k
  eval: {path: hiyouga/geometry3k, split: test}
  system_prompt: Reason inside <think> </think> tags, and then put the final answer in \boxed{}.
rewards:
  - {name: math, weight: 0.9}
  - {name: think_format, weight: 0.1}
algorithm: {name: ppo, kl_coef: 0.01}
rollout: {prompts_per_step: 128, group_size: 2, max_new_tokens: 2048}
optim: {learning_rate: 1.0e-6, critic_learning_rate: 9.0e-6, warmup_steps: 10, weight_decay: 0.01, updates_per_step: 2}
strategy: {name: fsdp}
run: {output_dir: out/geo3k/ppo, max_steps: 300}
