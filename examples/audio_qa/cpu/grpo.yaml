model:
  path: out/samples/audio_model   # of Qwen2-Audio's class: whisper-tiny's encoder joined to SmolLM2-135M
  freeze_towers: true
  gradient_checkpointing: true
data:
  train: out/samples/avqa/train.jsonl
  system_prompt: Listen to the audio, and put the letter of the right option inside <answer> </answer> tags.
rewards: [choice]
algorithm: {name: grpo, kl_coef: 0.01}
rollout: {prompts_per_step: 2, group_size: 8, max_new_tokens: 8}
optim: {learning_rate: 1.0e-6}
strategy: {name: fsdp}
run: {output_dir: out/cpu/audio_qa, max_steps: 2}
