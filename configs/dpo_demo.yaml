# Teach a small model to prefer a plain answer to one that stalls. It runs on a CPU.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
train_dataset: examples/plain_pairs.jsonl
eval_fraction: 0.25
output_dir: outputs/dpo_demo
lora: true
global_batch_size: 6
num_train_epochs: 2
learning_rate: 1e-4
warmup_steps: 0
eval_steps: 3
eval_on_start: true
report_to: none
