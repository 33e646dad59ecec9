"""Reads the completions that passed in an earlier run, as rows of demonstrations."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from env_runners.prompts.demonstrations import count_images
from env_runners.prompts.row_records import Message, Shard
from learner.storage.configs import read_config
from learner.storage.run_files import CONFIG, ROLLOUTS, is_run, parse_group
from rewards.base.errors import InputError

Record = dict[str, Any]


def passing_rollouts(run: Path) -> Iterator[Shard] | None:
    """Gives a shard for each training iteration, or None if the folder isn't a run's."""
    return _shards(run) if is_run(run) else None


def _shards(run: Path) -> Iterator[Shard]:
    keys, seen = read_config(run / CONFIG), set[bytes]()
    # Not the evaluations' files, whose prompts are held out.
    for path in sorted(path for path in (run / ROLLOUTS).glob("*.jsonl") if path.stem.isdecimal()):
        yield Shard(f"{run.name}/{ROLLOUTS}/{path.name} line", _records(path, keys, seen))
    if not seen:
        raise InputError(
            f"no completion of {run}'s training reached its pass_threshold, so it has nothing to "
            "show. Give other demonstrations."
        )


def _records(path: Path, keys: Mapping[str, Any], seen: set[bytes]) -> Iterator[tuple[int, Record]]:
    """Yields each passing completion that isn't the same as an earlier one."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            group = parse_group(line, path, number)
            own = {**keys, **keys.get("mixture", {}).get(group.get("part"), {})}
            passed = (one for one in group["completions"] if _passes(one, own))
            for record in (r for one in passed for r in _rows(group, one, f"{path} line {number}")):
                if (digest := hashlib.sha256(json.dumps(record).encode()).digest()) not in seen:
                    seen.add(digest)
                    yield number, record


def _passes(completion: Mapping[str, Any], keys: Mapping[str, Any]) -> bool:
    name = keys.get("pass_reward")
    score = completion.get("rewards", {}).get(name) if name else completion.get("reward")
    # A reply that was cut off would teach the model to stop there.
    whole = not (completion.get("cut") or completion.get("failed"))
    return whole and score is not None and bool(score >= keys.get("pass_threshold", 1.0))


def _rows(group: Mapping[str, Any], completion: Mapping[str, Any], where: str) -> Iterator[Record]:
    prompt, messages = completion.get("prompt", group["prompt"]), completion["messages"]
    if count_images(messages if isinstance(prompt, str) else prompt + messages):
        raise InputError(f"{where} has an image, of which a run keeps only a thumbnail.")
    keywords = {"chat_template_kwargs": group.get("chat_template_kwargs")}
    if calls := completion.get("calls"):
        if any(message.get("tool_calls") for message in messages):
            raise InputError(
                f"{where} has an agent's tool calls, whose schemas a run doesn't keep."
            )
        yield from ({"messages": chat} for chat in _conversations(prompt + messages, calls))
    elif isinstance(prompt, str) and len(messages) == 1:
        yield keywords | {"prompt": prompt, "completion": messages[0].get("content")}
    else:
        # The first reply repeats any prefill.
        prefilled = isinstance(prompt, list) and prompt[-1].get("role") == "assistant"
        yield keywords | {"prompt": prompt[:-1] if prefilled else prompt, "completion": messages}


def _conversations(
    messages: list[Message], calls: list[Mapping[str, Any]]
) -> Iterator[list[Message]]:
    """Yields the branches of an agent's calls. Each sampled reply is trained in only one."""
    before = {index: index - 1 for index in range(len(messages))}
    before |= {call["start"]: call["follows"] for call in calls}
    untrained = [call["reply"] for call in calls]
    while untrained:
        chat, index = [], untrained[-1]
        while index is not None:
            chat.append(messages[index] | {"weight": int(index in untrained)})
            untrained = [other for other in untrained if other != index]
            index = before[index]
        yield chat[::-1]
