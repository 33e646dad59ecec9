"""Teaches SmolLM2-135M-Instruct to add two numbers. Run by `make demo`; takes a seed."""

import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import sums
from transformers import AutoModelForCausalLM, AutoTokenizer

from learner import GRPOConfig
from rewards import math_answer

seed = int(sys.argv[1]) if len(sys.argv) > 1 else 0

Path("runs").mkdir(exist_ok=True)
run = Path(tempfile.mkdtemp(prefix="demo-", dir="runs"))
config = GRPOConfig.from_yaml(Path(__file__).with_name("sums.yaml"))
# At a constant rate, the final score would depend much on the last few batches.
algo = config.training(output_dir=run, seed=seed, lr_scheduler_type="linear").build_algo()


def evaluated():
    """The groups of the latest evaluation."""
    rollouts = run / "rollouts" / f"{algo.iteration:06}-evaluation.jsonl"
    return [json.loads(line) for line in rollouts.read_text().splitlines()]


def show_accuracy(when, evaluation):
    accuracy = evaluation["reward"]
    print(f"\nHeld-out accuracy {when}: {accuracy:.2f}")
    for group in evaluated()[:4]:
        answer = group["completions"][0]["messages"][0]["content"]
        print(f"  {group['prompt'][-1]['content']:18} {answer!r}")
    print()
    return accuracy


def saved_accuracy(folder, chats):
    """Asks the saved model the same questions, with transformers alone."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=config.max_completion_length)
    replies = tokenizer.batch_decode(
        ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
    )
    gold = {row["question"]: row["answer"] for row in sums.held_out()}
    return fmean(math_answer(replies, [gold[chat[-1]["content"]] for chat in chats]))


before = show_accuracy("before training", algo.evaluate())
while algo.iteration < algo.iterations:
    result = algo.train()
    print(
        f"iteration {algo.iteration}/{algo.iterations}  reward {result['reward']:.2f}  "
        f"length {result['completions/mean_length']:.1f}  {result['step_time']:.1f} s",
        flush=True,
    )
after = show_accuracy("after training", result["evaluation"])
chats = [group["prompt"] for group in evaluated()]
algo.stop()
print(f"Accuracy went from {before:.2f} to {after:.2f}. The model is in {run}/model")
print(f"Loaded from there, it scores {saved_accuracy(run / 'model', chats):.2f}.")
