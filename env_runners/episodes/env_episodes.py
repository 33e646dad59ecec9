"""The episode loop: the model and an env take turns."""

from env_runners.engines.requests import TokenGenerator
from env_runners.episodes.admission import Admission
from env_runners.episodes.env_calls import reset, step_result
from env_runners.episodes.env_thread import EnvFailure, EnvThread
from env_runners.episodes.episode_config import EpisodeConfig, EpisodeResult
from env_runners.episodes.opponents import Opponent
from env_runners.episodes.trajectory import Trajectory
from env_runners.prompts.chat import Context, TooLong, Turn
from env_runners.prompts.hints import with_hint
from env_runners.prompts.vision_processor import Memo
from env_runners.records import Dropped, Ending, Episode, Task, derive_seed
from rewards.base.errors import InputError, error_context


class EnvEpisodes:
    def __init__(self, config: EpisodeConfig, engine: TokenGenerator) -> None:
        self._config, self._chat, self._engine = config, config.chat, engine
        self._envs: set[EnvThread] = set()
        self._admission = Admission()

    @property
    def deadline(self) -> float:
        return max([self._admission.deadline, *(env.deadline for env in self._envs.copy())])

    async def run_episode(
        self, task: Task, index: int, shown: Turn, memo: Memo
    ) -> EpisodeResult | Dropped:
        self._envs.add(env := EnvThread(self._config.make_env, self._config.timeout_s, task.seed))
        opponent = Opponent(self._config, self._engine, task, index, memo)
        try:
            try:
                start = await self._admission.admit(env, lambda own: reset(own, task, shown))
                start = await opponent.answer(env, start, opens=True)
                first = start.turn._replace(template_kwargs=shown.template_kwargs)
                with error_context(task.row.origin):
                    context = self._chat.begin(first, memo, self._config.max_prompt_length)
                    hinted = self._begin_hinted(first, task.hint, memo)
            except EnvFailure as failure:
                failed = f"The env's reset, on {task.row.origin}, {failure}"
                return EpisodeResult(Episode([], [], "failed"), Turn([]), {}, failed)
            except TooLong:
                more = f"has more tokens{', or has with its hint' * bool(task.hint)}"
                return Dropped(task, "too_long", f"{task.row.origin} {more}")
            state, failed = Trajectory(first, context, hinted, metrics=start.metrics), ""
            try:
                state.ending = await self._take_turns(env, opponent, state, task, index, memo)
            except TooLong:
                state.ending = "context"
            except EnvFailure as failure:
                failed = f"The env's step, on {task.row.origin}, {failure}"
            return EpisodeResult(state.episode(), self._chat.complete(first), state.metrics, failed)
        finally:
            self._envs.remove(env)
            env.close()

    def _begin_hinted(self, first: Turn, hint: str, memo: Memo) -> Context | None:
        if not hint:
            return None
        hinted = with_hint(self._chat.complete(first), hint)
        return self._chat.begin(hinted, memo, self._config.max_hinted_length)

    async def _take_turns(
        self,
        env: EnvThread,
        other: Opponent,
        state: Trajectory,
        task: Task,
        index: int,
        memo: Memo,
    ) -> Ending:
        """Alternate replies and env steps. Ids are only appended, so nothing is re-tokenised."""
        turns, limit = self._config.max_turns, self._config.max_prompt_length
        for number in range(1, turns + 1):
            seed, (ids, visual) = derive_seed(task.seed, index, number), state.context
            owner = state if turns > 1 else None
            reply = await self._engine.generate(
                ids, task.sampling, seed, visual, state.routes, owner
            )
            prefill = state.first.prefill if number == 1 else None
            state.add(reply, action := self._chat.reply(ids, reply.ids, prefill or ""))

            result = await env.run(lambda own: step_result(own.step(action)))
            result = await other.answer(env, result)
            state.rewards.append(result.reward)
            state.invalid_actions += result.invalid
            state.tool_errors += result.tool_errors
            state.metrics |= result.metrics
            state.messages[-1] = result.message or state.messages[-1]
            if result.ending:
                return result.ending
            if reply.ids[-1] in self._chat.stop_ids - self._chat.eos_ids:
                return "placeholder"
            if number == turns:
                break
            shown = result.turn._replace(template_kwargs=state.first.template_kwargs)
            try:
                context = self._chat.append_turn(state.context, shown, memo, limit)
                if state.hinted:
                    most = self._config.max_hinted_length
                    state.hinted = self._chat.append_turn(state.hinted, shown, memo, most)
            except InputError as error:
                raise EnvFailure(f"gave an observation that can't be shown: {error}") from None
            state.context = context
            state.messages += result.turn.messages
        return "turn_limit"

    def close(self) -> None:
        """Do nothing: each env is closed with its episode."""
