# GRPO rewards the judge of sft.yaml for right verdicts on HPDv3 (MizzenAI/HPDv3), on 8 GPUs.
model:
  path: out/judge/sft/model
  processor_kwargs: {max_pixels: 282240}
  freeze_towers: true
  gradient_checkpointing: true
data:
  train: data/HPDv3/train.json   # prompt, path1 (the winner), path2; with the images beside it
  eval: data/HPDv3/test.json
  drop_invalid: true             # rows whose images are missing
  judge: true
  max_eval_rows: 500
rewards: [verdict]
algorithm: {name: grpo, kl_coef: 0.001}
rollout: {prompts_per_step: 32, group_size: 8, max_new_tokens: 1024}
optim: {learning_rate: 1.0e-6, warmup_steps: 10, updates_per_step: 4}
strategy: {name: fsdp}
run: {output_dir: out/judge/grpo, max_steps: 500, save_every: 50, eval_every: 50}
