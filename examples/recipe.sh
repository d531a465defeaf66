#!/usr/bin/env bash
# recipe.sh COMMAND FOLDER/NAME [FLAGS] runs examples/FOLDER/NAME.yaml on all GPUs of this node.
# Without a GPU, or with CPU=1, it runs the small variant, examples/FOLDER/cpu/NAME.yaml. CPU=0 never does.
set -euo pipefail
here=$(dirname "$0") python=${PYTHON:-python} command=$1 name=$2
shift 2

cpu=${CPU:-$("$python" -c 'import torch; print(int(not torch.cuda.is_available()))')}
config=$here/$name.yaml
if [[ $cpu == 1 ]]; then
  config=$here/${name/\///cpu/}.yaml
  echo "Running the small variant for a CPU, $config." >&2
  export CUDA_VISIBLE_DEVICES= GPUS_PER_NODE=${GPUS_PER_NODE:-1}
  "$python" "$here/samples.py" "$config"
fi
exec "$here/launch.sh" "$command" --config "$config" "$@"
