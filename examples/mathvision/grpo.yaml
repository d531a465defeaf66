# GRPO on MATH-Vision (github.com/mathllm/MATH-V), at a size that a CPU can run.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  processor_kwargs: {do_image_splitting: false}
data:
  train: MATH-V/testmini.jsonl   # with its images/ folder beside it
rewards: [math]
algorithm: {name: grpo}
rollout: {prompts_per_step: 2, group_size: 8, max_new_tokens: 16}
run: {output_dir: out/mathvision, max_steps: 3}
