"""The config and the result of an episode, and a dataset row as an episode gets it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from env_runners.episodes.env_thread import PromptEnv
from env_runners.prompts.chat import Chat, Turn
from env_runners.prompts.image_loading import decode_image
from env_runners.prompts.row_records import Row
from env_runners.records import Episode
from rewards.base.errors import InputError
from rewards.sandbox.selection import Sandbox
from rewards.specs import Reward


@dataclass(frozen=True)
class EpisodeConfig:
    """The settings of a task's episodes. The defaults are for a dataset with no env."""

    chat: Chat
    rewards: list[Reward]
    reward_timeout_s: float
    reward_workers: int
    max_prompt_length: int  # which a history must fit for another turn
    make_env: Callable[[], Any] = PromptEnv
    timeout_s: float | None = None  # for each call to the env, or between an agent's calls
    max_turns: int = 1
    agent: bytes | None = None  # pickled, in place of the env
    agent_takes_address: bool = True  # or else finds the endpoint in its environment
    max_hinted_length: int | None = None  # of a teacher's history, with its hint
    sandbox: Sandbox | None = None  # if its rewards or tools need one

    def prompt_length(self, row: Row) -> int | None:
        """Count a row's tokens, unless the chat template refuses it."""
        try:
            return len(self.chat.begin(row_turn(row)).ids)
        except InputError:
            return None


class EpisodeResult(NamedTuple):
    episode: Episode
    first: Turn  # as the model got it
    metrics: Mapping[str, float]
    failure: str = ""
    notes: Sequence[str] = ()  # to tell the user


def row_turn(row: Row) -> Turn:
    return Turn(row.prompt, [decode_image(image) for image in row.images], row.template_kwargs)


def row_columns(row: Row, shown: Turn) -> dict[str, Any]:
    """Return the row's columns for users' code, with images decoded as the model sees them."""
    images = [decoded.image for decoded in shown.images]
    decoded = {"image": images[0], "images": images} if images else {}
    return row.columns | {name: decoded[name] for name in decoded if name in row.columns}


def row_with_prompt(row: Row, shown: Turn) -> dict[str, Any]:
    return row_columns(row, shown) | ({"prompt": shown.content} if shown.content else {})
