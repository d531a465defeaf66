model:
  path: out/cpu/judge/sft/model
  # One tile of 128 pixels, which the model turns into 4 tokens.
  processor_kwargs: {do_image_splitting: false, max_image_size: {longest_edge: 128}, image_seq_len: 4}
  freeze_towers: true
  gradient_checkpointing: true
data:
  train: out/samples/hpdv3/train.json
  eval: out/samples/hpdv3/test.json
  judge: true
  max_eval_rows: 4
rewards: [verdict]
algorithm: {name: grpo, kl_coef: 0.001}
rollout: {prompts_per_step: 2, group_size: 4, max_new_tokens: 32}
optim: {learning_rate: 1.0e-6, updates_per_step: 2}
strategy: {name: fsdp}
run: {output_dir: out/cpu/judge/grpo, max_steps: 2}
