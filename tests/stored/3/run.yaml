engine: transformers
precision: fp32
prompts_per_iteration: 2
num_generations: 4
max_completion_length: 6
lr: 0.01
iterations: 2
reward_workers: 1
num_gpus_per_learner: 0
num_gpus_per_env_runner: 0
dataset: rows.jsonl
rewards:
- scoring.py:low_ids
output_dir:
model_id: ./base
