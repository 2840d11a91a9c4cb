#!/bin/bash
# A job that goes on while MIN_NODES of its nodes are left, by default more than half:
#   sbatch --nodes=5 --gpus-per-node=8 elastic.sbatch ./train ARGS...
# Set RESTART=all for a program that does not rejoin, and RANKS_PER_NODE for nodes without GPUs.
#
# With three nodes or more, any launcher may be lost. But Slurm itself ends a batch job when the
# host that runs this script fails. To outlive that host too, run the script from a login node:
#   salloc --no-kill --exclusive --signal=TERM@120 --nodes=5 --gpus-per-node=8 \
#     bash elastic.sbatch ./train ARGS...
#SBATCH --job-name=train
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --no-kill
#SBATCH --signal=TERM@120
set -euo pipefail

# srun carries this to every node. Only launchers that know it can join the job.
PCOORD_TOKEN=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')
export PCOORD_TOKEN

nodes=${MIN_NODES:-$((SLURM_JOB_NUM_NODES / 2 + 1))}:$SLURM_JOB_NUM_NODES
flags=(--nnodes "$nodes" -n "${RANKS_PER_NODE:-gpu}" --restart "${RESTART:-rejoin}")
flags+=(--max-restarts 9 --grace 110s)

# A node that leaves writes a report of its own, so each has its own file, in a shared folder.
rm -f "report-$SLURM_JOB_ID"-*.json
# shellcheck disable=SC2016
launch='exec pcoord run --report "report-$SLURM_JOB_ID-$SLURM_NODEID.json" "$@"'
code=0
srun --ntasks-per-node=1 --no-kill --kill-on-bad-exit=0 --wait=0 \
  sh -c "$launch" - "${flags[@]}" -- "$@" || code=$?

# srun gives the worst code of all launchers, even of one that the job has outlived.
grep -qs '"result": "succeeded"' "report-$SLURM_JOB_ID"-*.json || exit "$code"
