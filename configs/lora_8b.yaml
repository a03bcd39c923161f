# LoRA on an 8B model, on one GPU of 24 GB or more. Give --train_dataset.
model_name_or_path: Qwen/Qwen3-8B
max_length: 4096
lora: true
lora_init: standard
lora_r: 16
lora_dropout: 0
global_batch_size: 16
learning_rate: 2e-4
lr_scheduler_type: cosine
