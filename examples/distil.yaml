# A small model learns to answer as a larger one would, with no reward. Runs on a CPU.
model_id: HuggingFaceTB/SmolLM2-135M-Instruct
teacher_model_id: HuggingFaceTB/SmolLM2-360M-Instruct
dataset: sums.py:train
eval_dataset: sums.py:held_out
prompts_per_iteration: 16
num_generations: 1
max_completion_length: 16
lr: 1e-5
iterations: 15
