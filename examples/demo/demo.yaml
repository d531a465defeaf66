model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  chat_template: false
rewards: [exact_match]
algorithm: {name: grpo, kl_coef: 0}
rollout: {prompts_per_step: 8, group_size: 16, max_new_tokens: 1}
optim: {learning_rate: 2.0e-5}
run: {max_steps: 30, save_every: 0, eval_every: 10}
