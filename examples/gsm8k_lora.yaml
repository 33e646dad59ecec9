# LoRA on one GPU, where engine and learner take turns. Install the extras `vllm` and `fla`.
model_id: Qwen/Qwen3.5-2B
chat_template_kwargs: {enable_thinking: false}
dataset: {source: openai/gsm8k, subset: main}
eval_dataset: {source: openai/gsm8k, subset: main}
system_prompt: Reason step by step, and put the final answer in \boxed{}.
rewards: [math_answer]
lora_rank: 32
prompts_per_iteration: 32
num_generations: 8
max_prompt_length: 512
max_completion_length: 512
evaluation_interval: 25
max_eval_prompts: 300
