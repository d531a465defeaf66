model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data: {chat_template: false}
algorithm: {name: grpo, kl_coef: 0}
rollout:
  environment: examples/maze/maze.py:Maze
  max_turns: 3
  max_turn_tokens: 1
  max_new_tokens: 40
  prompts_per_step: 4
  group_size: 8
  eval_temperature: 1.0
optim: {learning_rate: 2.0e-5}
run: {max_steps: 15, save_every: 0, eval_every: 0}
