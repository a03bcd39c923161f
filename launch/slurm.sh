#!/usr/bin/env bash
# A Slurm job that saves before its time limit or on preemption, is requeued, and resumes.
# Submit it from the repository's root. Protected data needs --password_file.
#   sbatch --nodes 4 --gpus-per-node 8 --time 12:00:00 launch/slurm.sh sft.py --config run.yaml
#SBATCH --job-name=shardtune
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@900
set -uo pipefail
export NNODES=$SLURM_JOB_NUM_NODES
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR

out_of_time=false
trap 'out_of_time=true; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1 # reaches the step, not this shell
trap : TERM # on preemption the step gets it too; stay until it has saved, and Slurm does the requeue

# The first start may name a checkpoint of its own. A requeued one takes the newest.
if [ "${SLURM_RESTART_COUNT:-0}" -gt 0 ]; then set -- "$@" --resume; else set -- "$1" --resume "${@:2}"; fi

# shellcheck disable=SC2016 # SLURM_NODEID is each node's own
srun --kill-on-bad-exit=0 bash -c 'NODE_RANK=$SLURM_NODEID exec launch/multi_node.sh "$@"' - "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done # a trap interrupts wait
wait "$step"
status=$?
if $out_of_time && [ "$status" -ne 0 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
