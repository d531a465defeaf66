#!/usr/bin/env bash
# Pairs -> a scalar reward model -> PPO against it, first in process and then through the server. Runs on a CPU.
set -euo pipefail
out=${1:-out/scalar_chain} model=${MODEL:-distilbert/distilgpt2} port=${PORT:-5077}
python "$(dirname "$0")/reviews.py" "$out/data"

lightrft-like reward --model.path "$model" --data.train "$out/data/pairs.jsonl" \
  --data.eval "$out/data/held_out_pairs.jsonl" --reward_model.centring 0.01 --optim.learning_rate 5e-5 \
  --run.max_steps "${STEPS:-20}" --run.output_dir "$out/reward"

ppo() {
  lightrft-like train --model.path "$model" --model.critic_path "$out/reward/model" --algorithm.name ppo \
    --data.train "$out/data/prompts.jsonl" --rollout.prompts_per_step 8 --rollout.max_new_tokens 1 \
    --optim.learning_rate 2e-5 --run.max_steps "${STEPS:-10}" --rewards "$1" --run.output_dir "$2"
}
ppo "{name: model, path: $out/reward/model}" "$out/local"

lightrft-like serve-reward --rewards "{name: model, path: $out/reward/model}" --server.port "$port" &
trap "kill $!" EXIT
ppo "{name: remote, url: 'http://127.0.0.1:$port/', batch_size: 64}" "$out/remote"
