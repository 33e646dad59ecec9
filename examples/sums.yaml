# The demo's task. Runs on a CPU in minutes.
model_id: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: sums.py:train
eval_dataset: sums.py:held_out
system_prompt: Answer briefly.
rewards: [math_answer]
prompts_per_iteration: 4
num_generations: 8
max_completion_length: 12
lr: 1e-5
iterations: 30
