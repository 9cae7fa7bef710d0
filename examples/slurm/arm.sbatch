#!/bin/bash
#SBATCH --job-name=fp8gate
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=02:00:00
# One arm of your train.py. sbatch passes FP8GATE_OUTPUT on, which is how attach finds its order.
# torchrun is the one task on a node, and its eight ranks need all the cores there, not the one that a task gets.
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" torchrun --nnodes="$SLURM_NNODES" --nproc-per-node=8 \
    --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" --rdzv-endpoint="$first_node:29500" train.py "$@"
