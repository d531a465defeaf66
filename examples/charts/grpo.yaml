model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  # One tile of 256 pixels, which the model turns into 16 tokens: a quarter of its usual work.
  processor_kwargs: {do_image_splitting: false, max_image_size: {longest_edge: 256}, image_seq_len: 16}
  freeze_towers: true
algorithm: {name: grpo, kl_coef: 0}
rollout: {prompts_per_step: 8, group_size: 16, max_new_tokens: 1}
optim: {learning_rate: 1.0e-5}
run: {max_steps: 30, save_every: 0, eval_every: 0}
