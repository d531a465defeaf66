model:
  path: out/spoken_digits/sft/model
  freeze_towers: true
rewards: [exact_match]
algorithm: {name: grpo, kl_coef: 0}
rollout: {prompts_per_step: 20, group_size: 16, max_new_tokens: 2}
optim: {learning_rate: 2.0e-5, schedule: linear}
run: {max_steps: 30, save_every: 0, eval_every: 0}
