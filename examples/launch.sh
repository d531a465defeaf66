#!/usr/bin/env bash
# Runs a lightrft-like command, or a Python script that calls the API, on this node's share of a job:
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=node0 examples/launch.sh train --config run.yaml
set -euo pipefail

python=${PYTHON:-python}
ranks=${GPUS_PER_NODE:-$("$python" -c 'import torch; print(max(1, torch.cuda.device_count()))')}
if [[ ${NNODES:-1} -gt 1 ]]; then
  : "${NODE_RANK:?must be set for more than one node}" "${MASTER_ADDR:?must be set for more than one node}"
fi
# After a signal the ranks save a checkpoint, which for a large model outlasts torchrun's default of 30 seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}

[[ ${1:-} == *.py ]] || set -- -m lightrft_like "$@"
exec "$python" -m torch.distributed.run \
  --nnodes "${NNODES:-1}" --node-rank "${NODE_RANK:-0}" --nproc-per-node "$ranks" \
  --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${MASTER_PORT:-29500}" \
  "$@"
