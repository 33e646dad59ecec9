# Two tasks in one run: sums from a dataset, and a game. Runs on a CPU.
model_id: HuggingFaceTB/SmolLM2-135M-Instruct
mixture:
  sums:
    weight: 1
    dataset: sums.py:train
    eval_dataset: sums.py:held_out
    system_prompt: Answer briefly.
    rewards: [math_answer]
    max_completion_length: 12
  guess:
    weight: 1
    env: guess.py:Guess
    system_prompt: Reply with a number.
    max_turns: 3
    max_completion_length: 3
    eval_temperature: 1
prompts_per_iteration: 8
num_generations: 8
lr: 1e-5
iterations: 20
