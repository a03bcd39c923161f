# A full fine-tune of an 8B model, on one node of 8 GPUs with 40 GB or more. Give --train_dataset.
model_name_or_path: Qwen/Qwen3-8B
max_length: 4096
global_batch_size: 128
lr_scheduler_type: cosine
