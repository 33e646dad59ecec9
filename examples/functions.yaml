# Python functions, run against their tests in a sandbox. Runs on a CPU.
model_id: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: functions.py:train
eval_dataset: functions.py:held_out
rewards: [code_tests]
prompts_per_iteration: 4
max_completion_length: 48
lr: 1e-5
iterations: 20
