"""A dataset as a gymnasium env."""

from typing import Any

import gymnasium as gym

from env_runners.data.row import Message

Observation = str | list[Message]


class AnyText(gym.spaces.Space[Observation]):
    """A string or a list of messages. gymnasium's `Text` wants an alphabet and a length."""

    def contains(self, x: Any) -> bool:
        return isinstance(x, str | list)


class PromptEnv(gym.Env[Observation, str]):
    """Shows the row's prompt and ends with the first answer. Reward functions do the scoring."""

    observation_space = AnyText()
    action_space: Any = AnyText()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        assert options is not None
        return options["prompt"], {}

    def step(self, action: str) -> tuple[Observation, Any, bool, bool, dict[str, Any]]:
        return "", None, True, False, {}
