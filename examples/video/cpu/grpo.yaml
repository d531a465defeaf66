model:
  path: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  freeze_towers: true
  gradient_checkpointing: true
data:
  train: out/samples/video_qa/train.json
  media: {video_fps: 1, video_max_frames: 2}
rewards: [examples/video/overlap.py:word_overlap]
algorithm: {name: grpo}
rollout: {prompts_per_step: 1, group_size: 8, max_new_tokens: 16}
strategy: {name: fsdp}
run: {output_dir: out/cpu/video, max_steps: 2}
