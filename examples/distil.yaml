# A small model learns to answer as a larger one would, with no reward. Runs on a CPU.
model_id: HuggingFaceTB/SmolLM2-135M-Instruct
teacher_model_id: HuggingFaceTB/SmolLM2-360M-Instruct
dataset: sums.py:train
eval_dataset: sums.py:held_out
system_prompt: Reply with the number only.
prompts_per_iteration: 8
num_generations: 4
max_completion_length: 12
lr: 2e-5
lr_scheduler_type: linear
iterations: 20
