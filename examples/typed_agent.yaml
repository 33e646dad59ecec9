# A framework's agent as it is, with a typed result. It needs openai-agents. Runs on a CPU.
model_id: HuggingFaceTB/SmolLM2-135M-Instruct
chat_template: tools.jinja
agent: typed_agent.py:solve
dataset: typed_agent.py:train
eval_dataset: typed_agent.py:held_out
max_turns: 2
prompts_per_iteration: 4
num_generations: 8
max_completion_length: 64
lr: 2e-5
iterations: 20
