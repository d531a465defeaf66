model: {path: base, precision: fp32, lora_rank: 2, lora_targets: [q_proj, v_proj]}
data: {train: prompts.jsonl, eval: prompts.jsonl, max_eval_rows: 1}
rewards: [rewards.py:low_ids]
algorithm: {name: ppo, kl_target: 0.01}
rollout: {prompts_per_step: 1, group_size: 2}
run: {output_dir: runs/ppo_lora, max_steps: 4}
