#!/usr/bin/env bash
# Nodes that may fail, leave and join. After each change the run resumes from its newest checkpoint.
# Run the same command on each node. Protected data needs --password_file, on all of them.
#   NNODES=2:4 MASTER_ADDR=node0 launch/elastic.sh sft.py --config run.yaml
set -euo pipefail
exec "$(dirname "$0")/torchrun.sh" \
    --nnodes "${NNODES:?set it to a number of nodes, or to MIN:MAX}" \
    --rdzv-backend c10d \
    --rdzv-endpoint "${MASTER_ADDR:?set it to the address of a node that stays up}:${MASTER_PORT:-29500}" \
    --rdzv-id "${JOB_ID:-shardtune}" \
    --max-restarts "${MAX_RESTARTS:-10}" \
    "$1" --resume "${@:2}"
