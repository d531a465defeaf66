model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  # One tile of 128 pixels, which the model turns into 4 tokens.
  processor_kwargs: {do_image_splitting: false, max_image_size: {longest_edge: 128}, image_seq_len: 4}
  freeze_towers: true
  gradient_checkpointing: true
data:
  train: out/samples/imagegen_cot/train_data.json
  judge: true
  rows_per_step: 2
optim: {learning_rate: 1.0e-4}
strategy: {name: fsdp}
run: {output_dir: out/cpu/judge/sft, max_steps: 12}
