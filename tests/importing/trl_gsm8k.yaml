model_name_or_path: Qwen/Qwen2.5-0.5B-Instruct
attn_implementation: sdpa
dataset_name: gsm8k
reward_funcs: [accuracy_reward, scoring.low_ids]
reward_weights: [1.0, 0.5]

per_device_train_batch_size: 4
gradient_accumulation_steps: 2
num_generations: 4
max_completion_length: 8
temperature: 0.9
num_train_epochs: 2

learning_rate: 1.0e-5
lr_scheduler_type: cosine
weight_decay: 0.1
max_grad_norm: 0.1
beta: 0.04
loss_type: grpo
bf16: false

output_dir: out
eval_strategy: steps
eval_steps: 3
save_steps: 0.5
logging_steps: 1
log_completions: true
report_to: none
