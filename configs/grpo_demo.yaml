# Reward a small model for right and brief answers to sums. It runs on a CPU.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
train_dataset: examples/sums.jsonl
eval_fraction: 0.5
reward: examples/brevity.py:is_brief,last_number
reward_weights: 0.5,1
output_dir: outputs/grpo_demo
lora: true
global_batch_size: 4
max_new_tokens: 16
learning_rate: 3e-4
warmup_steps: 0
eval_steps: 6
eval_on_start: true
report_to: none
