model:
  path: openai-community/gpt2
algorithm:
  name: ppo
  kl_coef: 0.3
  kl_target: 0.05
  kl_horizon: 64  # two steps of samples, so that the coefficient can move within a short run
  critic_warmup_steps: 2
rollout: {prompts_per_step: 8, group_size: 4, max_new_tokens: 10, eval_temperature: 1.0}
optim: {learning_rate: 2.0e-5, critic_learning_rate: 2.0e-5}
run: {max_steps: 50, save_every: 0, eval_every: 0}
