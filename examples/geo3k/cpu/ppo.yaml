model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  # One tile of 128 pixels, which the model turns into 4 tokens.
  processor_kwargs: {do_image_splitting: false, max_image_size: {longest_edge: 128}, image_seq_len: 4}
  freeze_towers: true
  gradient_checkpointing: true
data:
  train: out/samples/geo3k
  eval: out/samples/geo3k
  system_prompt: Reason inside <think> </think> tags, and then put the final answer in \boxed{}.
rewards:
  - {name: math, weight: 0.9}
  - {name: think_format, weight: 0.1}
algorithm: {name: ppo, kl_coef: 0.01}
rollout: {prompts_per_step: 8, group_size: 2, max_new_tokens: 8}
optim: {learning_rate: 1.0e-6, critic_learning_rate: 9.0e-6, updates_per_step: 2}
strategy: {name: fsdp}
run: {output_dir: out/cpu/geo3k/ppo, max_steps: 2}
