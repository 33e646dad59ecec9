# Two nodes of eight GPUs: eight sharded learners, and four runners of two GPUs that never wait.
# Give an output_dir on storage that outlives the job.
model_id: Qwen/Qwen3.5-9B
dataset: {source: openai/gsm8k, subset: main}
eval_dataset: {source: openai/gsm8k, subset: main}
rewards: [math_answer, {fn: soft_length_penalty, weight: 0.5}]
prompts_per_iteration: 128
num_generations: 8
max_prompt_length: 512
max_completion_length: 4096
epsilon_high: 0.28
iterations: 200
evaluation_interval: 20
checkpoint_interval: 10

engine: vllm
num_env_runners: 4
num_gpus_per_env_runner: 2
num_learners: 8
parallelism: fsdp
gradient_checkpointing: true
max_staleness: 2
