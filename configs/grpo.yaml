# Train on the model's own scored replies with LoRA. Add a model, its prompts and --reward.
lora: true
global_batch_size: 16
num_generations: 8
max_new_tokens: 512
learning_rate: 1e-5
