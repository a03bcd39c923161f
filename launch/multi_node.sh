#!/usr/bin/env bash
# A fixed set of nodes. Run this on each, with its own NODE_RANK. Node 0 is the one that asks for a password.
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=node0 launch/multi_node.sh sft.py --config run.yaml --resume
set -euo pipefail
exec "$(dirname "$0")/torchrun.sh" \
    --nnodes "${NNODES:?set it to the number of nodes}" \
    --node-rank "${NODE_RANK:?set it to the number of this node, from 0}" \
    --master-addr "${MASTER_ADDR:?set it to the address of node 0}" \
    --master-port "${MASTER_PORT:-29500}" \
    "$@"
