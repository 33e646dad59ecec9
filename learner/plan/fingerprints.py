"""Fingerprints the files and code that keys name, so that resuming notices an edit."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from learner.models.identity import fingerprint
from learner.models.model_info import ModelSource
from learner.plan.task_parts import TaskPart
from learner.settings.validation import SCORING_KEYS, Settings
from rewards.base.user_code.digests import code_digest

SAMPLING_KEYS = ("num_generations_eval", "eval_temperature")


def _prefixed(parts: Mapping[str, TaskPart]) -> Iterator[tuple[str, TaskPart]]:
    return ((f"mixture.{name}." if part.mixed else "", part) for name, part in parts.items())


def fixed_contents(
    settings: Settings,
    model: ModelSource,
    teacher: ModelSource | None,
    parts: Mapping[str, TaskPart],
) -> dict[str, Any]:
    """Returns, by key, what must not change when a run resumes. Chat templates are in full."""
    contents: dict[str, Any] = {
        key: code_digest(getattr(settings, key)) for key in ("loss_type", "advantage_fn")
    }
    contents["chat_template"] = model.chat.tokenizer.chat_template
    if adapter := model.spec.adapter_id:
        contents["model_id"] = fingerprint(adapter, model.spec.adapter_revision)
    if teacher:
        contents["teacher_model_id"] = teacher.base
    for prefix, part in _prefixed(parts):
        contents[f"{prefix}chat_template"] = part.episode_config.chat.tokenizer.chat_template
        contents[f"{prefix}tools"] = part.episode_config.chat.template_kwargs.get("tools")
    return dict(json.loads(json.dumps(contents)))  # as a checkpoint gives it back


def measures(parts: Mapping[str, TaskPart]) -> dict[str, Any]:
    """Returns, by key, what a run's scores depend on. It may change when the run resumes."""
    found: dict[str, Any] = {}
    for prefix, part in _prefixed(parts):
        keys = part.settings
        own: dict[str, Any] = {
            key: code_digest(code) for key in SCORING_KEYS if (code := getattr(keys, key))
        }
        if sets := part.evaluation:
            sampled = next(iter(sets.values()))
            own |= {
                "eval_dataset": {name: source.rows.fingerprint for name, source in sets.items()},
                "eval_temperature": float(sampled.sampling.temperature),
                "num_generations_eval": sampled.group_size,
                "max_eval_prompts": keys.max_eval_prompts,
                "pass_reward": keys.pass_reward,
                "pass_threshold": keys.pass_threshold,
            }
        found |= {f"{prefix}{key}": value for key, value in own.items()}
    return found


def reward_digest(measured: Mapping[str, Any]) -> str:
    """Digests those of `measures` that a single held-out prompt's reward depends on."""
    own = {k: v for k, v in measured.items() if k.endswith((*SCORING_KEYS, *SAMPLING_KEYS))}
    return hashlib.sha256(json.dumps(own, sort_keys=True).encode()).hexdigest()[:16]
