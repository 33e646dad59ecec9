# The model learns from itself, when it is shown each row's answer. Runs on a CPU.
model_id: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: sums.py:with_hints
eval_dataset: sums.py:held_out
teacher_hint: hint
system_prompt: Answer briefly.
rewards: [math_answer]    # With one completion in a group, they only score the evaluations.
prompts_per_iteration: 16
num_generations: 1
max_completion_length: 12
lr: 2e-5
iterations: 20
