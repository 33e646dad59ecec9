"""The models, prompts and reward that the benchmarks train on."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2Tokenizer

from learner.data.rows import Rows, load_rows

GROUP_SIZE, LR = 8, 1e-6
DEMONSTRATIONS = 8  # in a batch, which is the default of both trainers
EXAMPLES, FIRST_QUESTION = range(4, 8), 20  # rows of GSM8K; these examples take 736 tokens
TEXT, VISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
NEVER_SAMPLED = "<jupyter_script>"  # a special token of both models


@dataclass(frozen=True)
class Workload:
    model: str  # a folder
    rows: list[dict[str, Any]]  # one step's prompts, the same at every step
    length: int
    precision: str
    warm_up: list[dict[str, Any]]  # for a peer whose uncounted first step would take minutes


def varied(completion_ids: list[list[int]], **kwargs: Any) -> list[float]:
    """A reward that differs within every group, so that no trainer can skip a completion."""
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]


def save_with_tokenizer(model: Any, folder: str) -> None:
    """Saves a model with random weights, and a tokenizer of single bytes."""
    model.save_pretrained(folder)
    words = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    Qwen2Tokenizer({word: n for n, word in enumerate(words)}, merges=[]).save_pretrained(folder)


def _gsm8k(source: str) -> tuple[Rows, str]:
    """Returns the rows, and a text of worked examples."""
    rows = load_rows(source if Path(source).exists() else {"source": source, "subset": "main"})
    form = "Question: {question}\nAnswer: {answer}\n\n"
    return rows, "".join(form.format(**rows[index].columns) for index in EXAMPLES)


def demonstration_workloads(gsm8k: str, scratch: Path, precision: str) -> dict[str, Workload]:
    """One batch of worked problems, without and with a long system prompt."""
    (rows, examples), loads = _gsm8k(gsm8k), {}
    model = _linked(TEXT, scratch, {})
    for name, system in (("GSM8K", []), ("shared", [{"role": "system", "content": examples}])):
        batch = [
            {
                "prompt": [*system, {"role": "user", "content": columns["question"]}],
                "completion": [{"role": "assistant", "content": columns["answer"]}],
            }
            for columns in (rows[FIRST_QUESTION + n].columns for n in range(DEMONSTRATIONS))
        ]
        loads[name] = Workload(model, batch, 0, precision, batch)
    return loads


def workloads(gsm8k: str, scratch: Path, precision: str, prompts: int = 4) -> dict[str, Workload]:
    rows, examples = _gsm8k(gsm8k)
    questions = [rows[FIRST_QUESTION + index].columns["question"] for index in range(prompts)]

    def asking(*texts: str) -> list[dict[str, Any]]:
        return [{"prompt": [{"role": "user", "content": text}]} for text in texts]

    noise = np.random.default_rng(0).integers(256, size=(2, 384, 512, 3), dtype=np.uint8)
    pictured = [asking("Describe the image.")[0] | {"image": Image.fromarray(n)} for n in noise]
    text, short = _endless(TEXT, scratch), asking(*questions)
    few_shot = asking(*(f"{examples}Question: {question}" for question in questions))
    return {
        "short": Workload(text, short, 64, precision, short),
        "few-shot": Workload(text, few_shot, 64, precision, short),
        "vision": Workload(_endless(VISION, scratch), pictured, 32, precision, pictured),
    }


def _download(model_id: str) -> Path:
    return Path(snapshot_download(model_id, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


def _endless(model_id: str, scratch: Path) -> str:
    """The model with an end token that it won't sample, so that few completions end early."""
    token = json.loads((_download(model_id) / "vocab.json").read_bytes())[NEVER_SAMPLED]
    changes: dict[str, dict[str, Any]] = {
        "tokenizer_config.json": {"eos_token": NEVER_SAMPLED},
        "special_tokens_map.json": {"eos_token": NEVER_SAMPLED},
        "generation_config.json": {"eos_token_id": token},
        "preprocessor_config.json": {"do_image_splitting": False},
    }
    return _linked(model_id, scratch, changes)


def _linked(model_id: str, scratch: Path, changes: dict[str, dict[str, Any]]) -> str:
    """A folder of links to a model's files, but for copies of those that have `changes`."""
    stored, folder = _download(model_id), scratch / model_id
    folder.mkdir(parents=True)
    for file in filter(Path.is_file, stored.iterdir()):
        if file.name in changes:
            changed = json.loads(file.read_bytes()) | changes[file.name]
            (folder / file.name).write_text(json.dumps(changed))
        else:
            (folder / file.name).symlink_to(file)
    return str(folder)
