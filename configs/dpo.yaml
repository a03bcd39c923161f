# Tune on preference pairs with LoRA. Add a model and its data; --init_adapter goes on from fine-tuning.
lora: true
global_batch_size: 16
learning_rate: 5e-5
lr_scheduler_type: cosine
warmup_ratio: 0.1
