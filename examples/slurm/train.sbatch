#!/usr/bin/env bash
# Trains in as many jobs as it takes. From the repository's root, in the environment that has streampack:
#
#   sbatch examples/slurm/train.sbatch 'corpus/*.jsonl.zst' --steps 100000 --output /shared/run
#
# Use one task for each GPU. srun starts Python directly, because Slurm's warning goes to the tasks of a step:
# neither this shell nor torchrun would pass it on.
#
#SBATCH --job-name=streampack
#SBATCH --ntasks=2
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

MASTER_ADDR=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

echo "Start $((${SLURM_RESTART_COUNT:-0} + 1)) of job $SLURM_JOB_ID"
srun "${PYTHON:-python}" examples/train_clm.py "$@"
status=$?

# 75: saved, and not finished. 138: the warning came while Python was still starting. Any other failure would
# only happen again.
if [[ $status == 75 || $status == 138 ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
