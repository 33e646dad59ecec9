# Your own program, through an OpenAI client. Runs on a CPU.
model_id: HuggingFaceTB/SmolLM2-135M-Instruct
chat_template: tools.jinja
agent: agent.py:solve
dataset: agent.py:train
eval_dataset: agent.py:held_out
max_turns: 2
prompts_per_iteration: 4
num_generations: 8
max_completion_length: 48
lr: 1e-5
iterations: 10
