# The model never gets a reward here, until 32 demonstrations show it the format. Runs on a CPU.
model_id: HuggingFaceTB/SmolLM2-135M-Instruct
demonstrations: dates.py:worked
demonstration_epochs: 3
demonstration_lr: 1e-4
dataset: dates.py:train
eval_dataset: dates.py:held_out
system_prompt: Answer briefly.
rewards: [exact_match]
prompts_per_iteration: 4
max_completion_length: 10
lr: 1e-5
iterations: 30
