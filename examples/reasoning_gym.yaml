# Generated tasks and their own grader. Needs the reasoning-gym extra, and runs on a CPU.
model_id: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: {source: "reasoning_gym:chain_sum", args: &easy {max_terms: 2, max_digits: 2}}
eval_dataset: {source: "reasoning_gym:chain_sum", args: *easy}
system_prompt: Answer briefly.
rewards: [reasoning_gym]
prompts_per_iteration: 4
max_completion_length: 12
lr: 1e-5
iterations: 30
