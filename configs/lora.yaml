# A good first run: LoRA on any model. Give --model_name_or_path and --train_dataset.
lora: true
lora_init: standard
lora_r: 16
lora_dropout: 0
learning_rate: 2e-4
lr_scheduler_type: cosine
warmup_ratio: 0.05
