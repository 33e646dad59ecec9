# A verifiers taskset, through an agent. docs/catalogues.md says how to set up its Python.
model_id: HuggingFaceTB/SmolLM2-135M-Instruct
agent: agent.py:play
dataset: agent.py:tasks
prompts_per_iteration: 2
num_generations: 4
max_completion_length: 16
lr: 1e-5
iterations: 2
