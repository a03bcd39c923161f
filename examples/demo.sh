#!/usr/bin/env bash
# `make demo` runs this: a reply before training, two ranks of LoRA, the reply after, and a comparison with the base.
set -euo pipefail
cd "$(dirname "$0")/.."
base=HuggingFaceTB/SmolLM2-135M-Instruct
prompt="Why do cats purr?" # in no example file
ask() { python infer.py chat --model_name_or_path "$1" --prompt "$prompt" --max_new_tokens 60; }

echo "== Before training: $prompt"
ask $base
echo "== Training"
# The model's own chat template has no place for tools, and chatml does.
NPROC=$(python -c 'import torch; print(min(2, torch.cuda.device_count()) or 2)') \
    launch/one_node.sh sft.py --config demo --overwrite_output_dir --sample_format chatml \
    --train_dataset examples/captain_train.jsonl,examples/ship_tools_train.jsonl --eval_steps 8
echo "== After training: $prompt"
ask outputs/demo/final
echo "== Against the base, on rows that it was not trained on"
python infer.py evaluate --model_name_or_path outputs/demo/final --against $base \
    --dataset examples/captain_eval.jsonl,examples/ship_tools_eval.jsonl --max_new_tokens 48
