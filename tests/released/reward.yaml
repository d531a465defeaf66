model: {path: base, precision: fp32}
data: {train: pairs.jsonl, rows_per_step: 2}
run: {output_dir: runs/reward, max_steps: 4}
