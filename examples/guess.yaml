# A gymnasium env with text actions. Evaluation plays seeds that training doesn't.
model_id: HuggingFaceTB/SmolLM2-135M-Instruct
env: guess.py:Guess
env_config: {highest: 5}
system_prompt: Reply with a number.
max_turns: 3
prompts_per_iteration: 4
num_generations: 8
max_completion_length: 3
lr: 2e-5
iterations: 20
evaluation_interval: 20
eval_temperature: 1
