# GRPO on questions about videos, for 8 GPUs.
model:
  path: Qwen/Qwen2.5-VL-7B-Instruct
  freeze_towers: true
  gradient_checkpointing: true
data:
  train: data/video_qa/train.json   # messages and videos, as in LLaMA-Factory's mllm_video_demo.json
  media: {video_fps: 2, video_max_frames: 32, video_max_pixels: 100352}
rewards: [examples/video/overlap.py:word_overlap]
algorithm: {name: grpo}
rollout: {prompts_per_step: 32, group_size: 8, max_new_tokens: 256}
optim: {learning_rate: 1.0e-6, warmup_steps: 10}
strategy: {name: fsdp}
run: {output_dir: out/video, max_steps: 300}
