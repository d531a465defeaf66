# GRPO on the sound tracks of AVQA, for 8 GPUs.
model:
  path: Qwen/Qwen2-Audio-7B-Instruct
  freeze_towers: true
  gradient_checkpointing: true
data:
  train: data/avqa/train.jsonl   # question_text, multi_choice, answer (an index from 0), audio_path
  system_prompt: Listen to the audio, and put the letter of the right option inside <answer> </answer> tags.
rewards: [choice]
algorithm: {name: grpo, kl_coef: 0.01}
rollout: {prompts_per_step: 32, group_size: 8, max_new_tokens: 64}
optim: {learning_rate: 1.0e-6, warmup_steps: 10}
strategy: {name: fsdp}
run: {output_dir: out/audio_qa, max_steps: 500}
