"""Plays the other seat of a game: with the user's function, or with the policy itself."""

import asyncio
from functools import partial
from itertools import count
from typing import Any

from env_runners.engines.requests import TokenGenerator
from env_runners.episodes.env_calls import StepResult, step_result
from env_runners.episodes.env_info import OpponentTurn
from env_runners.episodes.env_thread import EnvThread
from env_runners.episodes.episode_config import EpisodeConfig
from env_runners.models.expert_routing import NO_ROUTES
from env_runners.prompts.chat import Context
from env_runners.prompts.vision_processor import Memo
from env_runners.records import Task, derive_seed

OPENING = "opening"  # in a group's memo, with the move's number


class Opponent:
    """One episode's opponent. The policy's replies in this seat aren't trained on."""

    def __init__(
        self, config: EpisodeConfig, engine: TokenGenerator, task: Task, index: int, memo: Memo
    ) -> None:
        self._config, self._engine, self._task = config, engine, task
        self._index, self._memo = index, memo
        self._moves = count()
        self._context: Context | None = None

    async def answer(self, env: EnvThread, result: StepResult, opens: bool = False) -> StepResult:
        """Make the opponent's moves, if it has any, until the model is to move or the game is over.

        A group shares the moves that open its game, so that its episodes have one prompt.
        """
        first = result
        while turn := result.opponent:
            number = next(self._moves)
            if not opens:
                action, self._context = await self._choose(env, result, self._index + 1, number)
            else:
                if (OPENING, number) not in self._memo:
                    choosing = self._choose(env, result, 0, number)
                    self._memo[OPENING, number] = asyncio.ensure_future(choosing)
                action, self._context = await self._memo[OPENING, number]
            result = await env.run(partial(_play, turn, action))
        metrics = first.metrics | result.metrics
        return first._replace(
            turn=result.turn, reward=result.reward, ending=result.ending, metrics=metrics
        )

    async def _choose(
        self, env: EnvThread, result: StepResult, stream: int, number: int
    ) -> tuple[str, Context | None]:
        assert result.opponent
        if choose := result.opponent.choose:
            return await env.run(lambda _: str(choose())), None
        chat, limit, task = self._config.chat, self._config.max_prompt_length, self._task
        turn = result.turn._replace(template_kwargs=task.row.template_kwargs)
        if self._context is None or result.opponent.is_first:
            ids, visual = chat.begin(turn, self._memo, limit)
        else:
            ids, visual = chat.append_turn(self._context, turn, self._memo, limit)
        seed = derive_seed(task.seed, stream, number, 0)
        reply = await self._engine.generate(ids, task.sampling, seed, visual, NO_ROUTES, self)
        return chat.reply(ids, reply.ids, ""), Context(ids + reply.ids, visual)


def _play(turn: OpponentTurn, action: str, _: Any) -> StepResult:
    return step_result(turn.play(action))
