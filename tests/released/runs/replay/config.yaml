# The resolved configuration of this run, written by lightrft-like.
model:
  path: base
  critic_path: null
  processor_kwargs: {}
  chat_template: null
  precision: fp32
  attention: auto
  gradient_checkpointing: false
  freeze_towers: false
  train_layers: null
  lora_rank: 0
  lora_alpha: null
  lora_targets: []
  adapter: null
  load_in_4bit: false
  trust_remote_code: false
data:
  train:
  - path: prompts.jsonl
    split: null
    subset: null
    weight: null
  eval: []
  mixed: []
  columns: {}
  system_prompt: null
  chat_template: true
  shuffle: true
  max_prompt_tokens: null
  max_eval_rows: null
  drop_invalid: false
  rows_per_step: 16
  min_reward: null
  judge: false
  instruction: null
  media:
    allow_urls: false
    max_pixels: 64000000
    max_megabytes: 1024.0
    max_audio_seconds: 600.0
    max_video_seconds: 600.0
    video_fps: 2.0
    video_max_frames: 32
    video_max_pixels: 262144
rewards:
- name: rewards.py:low_ids
  weight: 1.0
  label: null
  path: null
  processor_kwargs: {}
  trust_remote_code: false
  precision: auto
  head: null
  with_prompt: true
  text_pair: false
  mode: pairwise
  instruction: null
  scale:
  - 1.0
  - 10.0
  opponents: null
  max_new_tokens: 256
  engine: native
  url: null
  dialect: native
  batch_size: null
  concurrency: 8
  timeout_seconds: 300.0
  retries: 5
algorithm:
  name: gspo
  overlong_buffer: 0.0
  overlong_penalty: 1.0
  reward_norm: none
  reward_clip: null
  dynamic_sampling: false
  max_refills: 8
  advantage: group
  std_epsilon: 1.0e-06
  quantiles:
  - 0.7
  - 0.95
  whiten_advantages: false
  advantage_clip: null
  mask_truncated: false
  loss: gspo
  clip: 0.0003
  clip_high: 0.0004
  dual_clip: null
  drift_coef: 0.0
  entropy_coef: 0.0
  high_entropy_share: 1.0
  sft_coef: 0.0
  reduction: sequence_mean
  replay_groups: 1
  replay_max_age: 4
  replay_priority: 1.0
  correction: token_truncate
  correction_limit: 2.0
  kl_coef: 0.0
  kl_in: loss
  kl_estimator: k3
  kl_target: null
  kl_horizon: 10000
  reference_refresh_every: 0
  reference_mix: 0.6
  gamma: 1.0
  gae_lambda: 0.95
  value_clip: 0.2
  critic_warmup_steps: 0
rollout:
  engine: auto
  tensor_parallel: 1
  engine_options: {}
  memory_fraction: null
  prompts_per_step: 1
  group_size: 2
  max_new_tokens: 128
  temperature: 1.0
  top_k: 0
  top_p: 1.0
  first_token_temperature: null
  first_token_top_k: 16
  stop: []
  eval_temperature: 0.0
  sync_every: 1
  prompt_choice: all
  pass_reward: 0.5
  tools: []
  environment: null
  max_turns: 8
  max_turn_tokens: null
  timeout_seconds: 60.0
  cache_gb: null
  max_logprob_gap: null
reward_model:
  heads:
  - preference
  pooling: last
  layer: -1
  margin: 0.0
  centring: 0.0
dpo:
  loss: sigmoid
  beta: 0.1
ilql:
  expectile: 0.7
  gamma: 0.99
  cql_coef: 0.1
  awac_coef: 1.0
  awac_beta: 0.0
  target_every: 5
  target_rate: 0.1
  guidance: 1.0
optim:
  optimizer: adamw
  learning_rate: 1.0e-06
  critic_learning_rate: 1.0e-05
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  schedule: constant
  warmup_steps: 0
  max_grad_norm: 1.0
  updates_per_step: 1
  epochs_per_step: 1
  aux_loss_coef: 0.0
  ema_decay: null
strategy:
  name: auto
  zero_stage: 3
  shard_ranks: null
  offload: none
  offload_reference: false
  sequence_parallel: 1
  max_tokens_per_batch: null
  timeout_minutes: 120.0
run:
  output_dir: runs/replay
  max_steps: 4
  seed: 0
  save_every: 20
  keep_checkpoints: 2
  keep_best: true
  eval_every: 20
  save_trajectories: true
  trackers: []
