# GRPO on video, with LLaMA-Factory's demonstration clips (github.com/hiyouga/LLaMA-Factory).
model:
  path: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  freeze_towers: true
data:
  train: LLaMA-Factory/data/mllm_video_demo.json
  media: {video_fps: 1, video_max_frames: 4}
rewards: [examples/video/overlap.py:word_overlap]
algorithm: {name: grpo}
rollout: {prompts_per_step: 1, group_size: 8, max_new_tokens: 16}
run: {output_dir: out/video, max_steps: 3}
