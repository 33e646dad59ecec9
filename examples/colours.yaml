# A vision task: answer with the circle's colour, and nothing else.
model_id: HuggingFaceTB/SmolVLM-256M-Instruct
processor_kwargs: {do_image_splitting: false}
freeze_vision_tower: true
dataset: colours.py:train
eval_dataset: {held_out: colours.py:held_out, shuffled: colours.py:shuffled}
rewards: [colours.py:only_the_colour]
prompts_per_iteration: 3
num_generations: 8
max_completion_length: 4
lr: 1e-5
iterations: 10
evaluation_interval: 10
