# A tool. The model's chat template must describe tools, as Qwen's does.
model_id: Qwen/Qwen3.5-0.8B
chat_template_kwargs: {enable_thinking: false}
dataset: calculator.py:products
tools: [calculator.py:calculate]
rewards: [math_answer]
max_turns: 3
max_completion_length: 128
lora_rank: 16
lr: 5e-5
iterations: 50
