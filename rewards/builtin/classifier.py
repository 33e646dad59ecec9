"""The `reward_model` reward: a Hugging Face sequence classifier."""

import functools
from typing import Any

from rewards.base.errors import InputError


def reward_model(
    prompt_messages: list[list[dict]],
    completion_messages: list[list[dict]],
    *,
    model_id: str,
    revision: str | None = None,
    device: str = "cpu",
    trust_remote_code: bool = False,
    **kwargs: Any,
) -> list[float]:
    """Score each conversation with the classifier."""
    import torch

    tokenizer, model = _load(model_id, revision, device, trust_remote_code)
    scores = []
    # One at a time: many reward models have no padding token, or pool on the wrong side of it.
    for prompt, completion in zip(prompt_messages, completion_messages, strict=True):
        if tokenizer.chat_template:
            text = tokenizer.apply_chat_template(prompt + completion, tokenize=False)
            inputs = tokenizer(text, add_special_tokens=False, return_tensors="pt")
        else:
            inputs = tokenizer(_plain(prompt), _plain(completion), return_tensors="pt")
        with torch.inference_mode():
            scores.append(model(**inputs.to(device)).logits.item())
    return scores


def _plain(messages: list[dict]) -> str:
    contents = [message.get("content") or "" for message in messages]
    return "\n".join(
        content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)
        for content in contents
    )


@functools.cache
def _load(
    model_id: str, revision: str | None, device: str, trust_remote_code: bool
) -> tuple[Any, Any]:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model, report = AutoModelForSequenceClassification.from_pretrained(
        model_id, revision=revision, trust_remote_code=trust_remote_code, output_loading_info=True
    )
    # transformers would give a language model a random head, and training would follow the noise.
    if report["missing_keys"] or model.config.num_labels != 1:
        raise InputError(
            f"{model_id} is not a reward model: it has {model.config.num_labels} outputs and lacks "
            f"the weights {sorted(report['missing_keys'])}. Give a trained sequence classifier "
            "with one output."
        )
    tokenizer = AutoTokenizer.from_pretrained(
        model_id, revision=revision, trust_remote_code=trust_remote_code
    )
    return tokenizer, model.to(device).eval()


def _warm_up(model_id: str, revision: str | None, device: str, trust_remote_code: bool) -> None:
    _load(model_id, revision, device, trust_remote_code)


reward_model._cohort_warm_up = _warm_up  # type: ignore[attr-defined]
