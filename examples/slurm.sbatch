#!/usr/bin/env bash
# From the project's folder:  sbatch examples/slurm.sbatch --config run.yaml
# Five minutes before its time is up the job saves and exits; submitting it again resumes.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@300
set -euo pipefail

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR NNODES=$SLURM_NNODES GPUS_PER_NODE=8
srun bash -c 'NODE_RANK=$SLURM_NODEID exec examples/launch.sh train "$@"' launch "$@"
