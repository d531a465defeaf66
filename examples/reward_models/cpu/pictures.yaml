model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  # One tile of 128 pixels, which the model turns into 4 tokens.
  processor_kwargs: {do_image_splitting: false, max_image_size: {longest_edge: 128}, image_seq_len: 4}
  freeze_towers: true
data:
  train: out/samples/hpdv3/train.json
  eval: out/samples/hpdv3/test.json
  instruction: "Is this a {prompt}?"
  rows_per_step: 8
optim: {learning_rate: 5.0e-5, warmup_steps: 3, schedule: linear}
run: {output_dir: out/cpu/reward_models/pictures, max_steps: 25, save_every: 0, eval_every: 0}
