"""A small taskset, in verifiers' own form."""

import verifiers.v1 as vf

WORDS = ["apple", "river", "cloud", "tiger", "stone", "bread", "green", "music"]


class SpellingData(vf.TaskData):
    word: str


class SpellingTask(vf.Task[SpellingData]):
    @vf.reward(weight=1.0)
    async def in_capitals(self, trace: vf.Trace) -> float:
        return float(self.data.word.upper() in trace.last_reply)


class SpellingTaskset(vf.Taskset[SpellingTask, vf.TasksetConfig]):
    def load(self) -> list[SpellingTask]:
        rows = (SpellingData(prompt=f"Write {word} in capitals.", word=word) for word in WORDS)
        return [SpellingTask(row, self.config.task) for row in rows]


__all__ = ["SpellingTaskset"]
