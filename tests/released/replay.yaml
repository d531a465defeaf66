model: {path: base, precision: fp32}
data: {train: prompts.jsonl}
rewards: [rewards.py:low_ids]
algorithm: {name: gspo, replay_groups: 1}
rollout: {prompts_per_step: 1, group_size: 2}
run: {output_dir: runs/replay, max_steps: 4}
