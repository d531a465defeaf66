#!/usr/bin/env bash
# Pairs -> a generative judge, by sft and then GRPO -> GRPO of a policy against it. Runs on a CPU.
set -euo pipefail
out=${1:-out/judge_chain} model=${MODEL:-distilbert/distilgpt2}
python "$(dirname "$0")/reviews.py" "$out/data"
pairs=(--data.train "$out/data/pairs.jsonl" --data.eval "$out/data/held_out_pairs.jsonl" --data.judge true
  --data.instruction "Which is kinder?" --run.eval_every 0 --run.save_every 0)

lightrft-like sft --model.path "$model" "${pairs[@]}" --data.rows_per_step 8 --optim.learning_rate 1e-4 \
  --optim.schedule linear --run.max_steps "${STEPS:-50}" --run.output_dir "$out/sft"

lightrft-like train --model.path "$out/sft/model" "${pairs[@]}" --rewards verdict --algorithm.kl_coef 0 \
  --rollout.max_new_tokens 12 --optim.learning_rate 5e-6 --run.max_steps "${STEPS:-5}" --run.output_dir "$out/judge"

# A pairwise reward averages 0.5 within each group, so progress shows in the second reward, which has no weight.
lightrft-like train --model.path "$model" --data.train "$out/data/prompts.jsonl" --algorithm.kl_coef 0 \
  --rewards "[{name: judge, path: $out/judge/model, max_new_tokens: 12, opponents: 1},
              {name: '$(dirname "$0")/reviews.py:kind', weight: 0}]" \
  --rollout.max_new_tokens 1 --optim.learning_rate 2e-5 --run.max_steps "${STEPS:-12}" --run.output_dir "$out/policy"
