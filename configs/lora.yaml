# A good first run: LoRA on any model, with rows left whole. Give --model_name_or_path and --train_dataset.
max_length: auto
lora: true
lora_init: standard
lora_r: 16
lora_dropout: 0
learning_rate: 2e-4
lr_scheduler_type: cosine
warmup_ratio: 0.05
