"""For `cohort check`: plays and scores groups with made-up replies in place of the model's."""

import asyncio
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any, cast

from env_runners.engines.base import Completion, Engine
from env_runners.episodes.episode_config import EpisodeConfig
from env_runners.episodes.rollout_worker import RolloutWorker
from env_runners.records import Group, Sampling, Task
from rewards.builtin.answer_extraction import marked
from rewards.builtin.gold_answers import accepted

MOCK_REPLIES = ("I don't know.", "The answer is 42.")
_FORMS = ("{}", "\\boxed{{{}}}", "<think>\nSo.\n</think>\n<answer>\n{}\n</answer>", "#### {}")
_OTHERS = (*"0123456789", "yes", "A", "", '{"answer": 42}', "First we think.\n" * 200)
MAX_VALUES = 6  # of a row, tried as replies


def likely_replies(task: Task, actions: Sequence[str]) -> list[str]:
    """Replies that a reward may pay for: the row's values, in the usual forms, and some others."""
    columns = sorted(
        task.row.columns.items(), key=lambda pair: pair[0] not in ("answer", "solution")
    )
    texts = [text for _, cell in columns if _is_text(cell) for text in accepted(cell)[:1]]
    values = [marked(text) or text for text in texts][:MAX_VALUES] or ["42"]
    replies = [*actions, *(form.format(values[0]) for form in _FORMS), *values, *texts[:1]]
    return list(dict.fromkeys([*replies, MOCK_REPLIES[1], *_OTHERS]))


def _is_text(cell: Any) -> bool:
    return isinstance(cell, str | int | float | list | dict)


class MockRolloutWorker:
    """A run's own player, with an engine that gives the stand-ins in turn."""

    def __init__(self, episode_config: EpisodeConfig) -> None:
        self._chat, self._texts = episode_config.chat, cycle(MOCK_REPLIES)
        self._loop, self._worker = (
            asyncio.Runner(),
            RolloutWorker(episode_config, cast(Engine, self)),
        )

    def groups(self, task: Task, replies: Sequence[str]) -> Iterator[Group]:
        """As many as hold the replies. Each also has a wrong one, for the others to differ from."""
        for start in range(0, len(replies), task.size - 1):
            self._texts = cycle([MOCK_REPLIES[0], *replies[start : start + task.size - 1]])
            if isinstance(group := self._loop.run(self._worker.rollout_group(task)), Group):
                yield group

    async def generate(
        self, ids: list[int], sampling: Sampling, *rest: Any, **more: Any
    ) -> Completion:
        whole = self._chat.tokenizer.encode(next(self._texts), add_special_tokens=False)
        whole += sorted(self._chat.eos_ids)[:1]
        reply = whole[: sampling.max_tokens]
        return Completion(reply, [0.0] * len(reply), [0] * len(reply), cut=reply != whole)

    def close(self) -> None:
        self._worker.close()
        self._loop.close()
