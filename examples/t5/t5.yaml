model:
  path: google/flan-t5-small
rewards: [exact_match]
algorithm: {name: grpo, kl_coef: 0}
rollout: {prompts_per_step: 4, group_size: 8, max_new_tokens: 2, eval_temperature: 1.0}
optim: {learning_rate: 2.0e-4}
run: {max_steps: 12, save_every: 0, eval_every: 0}
