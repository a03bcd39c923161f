# Distil SmolLM2-360M into the 135M on a few chats. For distill.py; it runs on a CPU.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
teacher_model_name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
train_dataset: examples/captain_train.jsonl
eval_dataset: examples/captain_eval.jsonl
output_dir: outputs/distill_demo
lora: true
lora_init: standard
lora_r: 16
lora_dropout: 0
global_batch_size: 8
num_train_epochs: 2
learning_rate: 1e-3
lr_scheduler_type: linear
warmup_steps: 2
eval_steps: 6
eval_on_start: true
report_to: none
