#!/usr/bin/env bash
# A Slurm job that saves before its time limit or on preemption, is requeued, and resumes.
# Submit it from the repository's root, with a --time well over 15 minutes. Protected data needs --password_file.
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

out_of_time=false is_ended=false
trap 'out_of_time=true; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1 # reaches the step, not this shell
trap is_ended=true TERM # Slurm has cancelled or requeued the job. The step gets it too, so stay until that has saved

# shellcheck disable=SC2016 # SLURM_NODEID is each node's own
srun --kill-on-bad-exit=0 bash -c 'NODE_RANK=$SLURM_NODEID exec "$@"' - \
    "${LAUNCH_DIR:-launch}/multi_node.sh" "$1" --resume "${@:2}" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done # a trap interrupts wait
wait "$step"
status=$?
# A partition's GraceTime signals only the step, and Slurm takes a job that ends within it for failed.
is_preempted() { [[ $(scontrol show job "$SLURM_JOB_ID") == *PreemptTime=[0-9]* ]]; }
if [ "$status" -ne 0 ] && ! $is_ended && { $out_of_time || is_preempted; }; then
    if [ "${SLURM_RESTART_COUNT:-0}" -lt "${MAX_RESTARTS:-100}" ]; then
        scontrol requeue "$SLURM_JOB_ID"
    else # or a job whose start takes all its time would come back for ever
        echo "Not requeued again after ${SLURM_RESTART_COUNT:-0} restarts. Raise --time or MAX_RESTARTS, and submit it anew." >&2
    fi
fi
exit "$status"
