"""A wrapper that lets a language model act in an env with discrete actions."""

import re
from collections.abc import Callable, Sequence
from typing import Any, SupportsFloat

import gymnasium as gym

from env_runners.episodes.env_thread import AnyText
from rewards.base.errors import InputError
from rewards.reasoning import after_thinking


class TextActions(gym.Wrapper):
    """Lists the actions of a `Discrete` space after each observation, and reads one from a reply.

    The last action that a reply names after any thought is taken. A reply that names none leaves
    the env as it was, costs `invalid_reward`, and is told so. Were it free, stalling would beat any
    losing game.
    """

    def __init__(
        self,
        env: gym.Env,
        actions: Sequence[str] | None = None,
        describe: Callable[[Any], Any] | None = None,
        invalid_reward: float = -0.1,
    ) -> None:
        super().__init__(env)
        if not isinstance(space := env.action_space, gym.spaces.Discrete):
            raise InputError(f"TextActions needs a Discrete action space, and this one is {space}.")
        numbers = range(int(space.start), int(space.start) + int(space.n))
        names = list(actions or map(str, numbers))
        if len({name.lower() for name in names}) != len(numbers) or len(names) != len(numbers):
            raise InputError(f"The env has {space.n} actions, and {names} must name each once.")
        self._actions = {name.lower(): number for name, number in zip(names, numbers, strict=True)}
        choices = "|".join(map(re.escape, sorted(self._actions, key=len, reverse=True)))
        self._pattern = re.compile(rf"(?<!\w)(?:{choices})(?!\w)")
        self._request = f"Reply with one of: {', '.join(names)}."
        self._describe, self._invalid_reward = describe or (lambda same: same), invalid_reward
        self.action_space = self.observation_space = AnyText()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return (self._describe(observation), self._request), info

    def step(self, action: str) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if not (named := self._pattern.findall(after_thinking(action).lower())):
            feedback = f"That names no action. {self._request}"
            return feedback, self._invalid_reward, False, False, {"invalid_action": True}
        observation, reward, terminated, truncated, info = self.env.step(self._actions[named[-1]])
        return (self._describe(observation), self._request), reward, terminated, truncated, info
