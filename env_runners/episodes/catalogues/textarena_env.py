"""A TextArena game as an env, for one player or for one seat of two."""

from collections.abc import Callable
from functools import partial
from typing import Any

import textarena

from env_runners.episodes.env_info import INVALID, OPPONENT, OpponentTurn
from rewards.base.errors import InputError, suggestion
from rewards.reasoning import after_thinking

Step = tuple[Any, float | None, bool, bool, dict[str, Any]]


def count_players(game_id: str, options: dict[str, Any]) -> int:
    """Return the fewest players that a game takes, and refuse one that needs over two."""
    if game_id not in (known := textarena.envs.registration.ENV_REGISTRY):
        raise InputError(f"TextArena has no game {game_id!r}.{suggestion(game_id, known)}")
    for players in (1, 2):
        try:
            textarena.make(game_id, **options).reset(num_players=players, seed=0)
        except Exception as error:  # Each game refuses a number in its own way.
            problem = error
        else:
            return players
    raise InputError(f"{game_id} starts with neither one player nor two: {problem!r}")


class TextArenaEnv:
    """Shows the game's new messages at each turn, since the episode keeps the earlier ones.

    The seed decides the model's seat, so all episodes of a group have the same one. Without an
    `opponent`, the episode loop has the policy play the other.
    """

    def __init__(
        self,
        game_id: str,
        players: int,
        opponent: Callable[[str], str] | None,
        options: dict[str, Any],
    ) -> None:
        self._make = partial(textarena.make, game_id, **options)
        self._players, self._opponent = players, opponent
        self._seat, self._seed, self._has_moved = 0, 0, False

    def reset(self, *, seed: int, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._seat, self._seed = seed % self._players, seed
        self._begin()
        observation, *_, info = self._next({})
        return observation, info

    def _begin(self) -> None:
        self._opponent_has_moved = False
        self._game = self._unwrapped = self._make()
        while isinstance(self._unwrapped, textarena.Wrapper):
            self._unwrapped = self._unwrapped.env
        self._game.reset(num_players=self._players, seed=self._seed)

    def step(self, action: str) -> Step:
        self._has_moved, state = True, self._unwrapped.state
        moves = state.game_info[self._seat]["turn_count"]
        done, _ = self._game.step(after_thinking(action).strip())
        # Only a valid move is counted.
        own = state.game_info[self._seat]
        info = {INVALID: own["invalid_move"] or (own["turn_count"] == moves and not done)}
        return self._result(info) if done else self._next(info)

    def _opponent_step(self, action: str) -> Step:
        done, _ = self._game.step(after_thinking(action).strip())
        if done and not self._has_moved:  # There is nothing to learn from a win without a move.
            self._begin()
            self._seat, done = self._unwrapped.state.current_player_id, False
        return self._result({}) if done else self._next({})

    def _next(self, info: dict[str, Any]) -> Step:
        if self._unwrapped.state.current_player_id == self._seat:
            return self._news(), None, False, False, info
        # TextArena's agents expect the whole game so far, as its own wrappers put it.
        seen = self._game.get_observation()[1] if self._opponent else self._news()
        choose = self._opponent and partial(self._opponent, seen)
        turn = OpponentTurn(self._opponent_step, choose, not self._opponent_has_moved)
        self._opponent_has_moved = True
        return str(seen), None, False, False, info | {OPPONENT: turn}

    def _news(self) -> str:
        """The messages that the player to move hasn't seen, but for its own actions."""
        player, messages = self._unwrapped.get_observation()
        names = self._unwrapped.state.role_mapping
        return "\n".join(
            text if sender == textarena.GAME_ID else f"[{names.get(sender, sender)}] {text}"
            for sender, text, kind in messages
            if sender != player or kind != textarena.ObservationType.PLAYER_ACTION
        )

    def _result(self, info: dict[str, Any]) -> Step:
        rewards, details = self._game.close()
        if self._players == 2:
            own, other = rewards[self._seat], rewards[1 - self._seat]
            forfeited = details[1 - self._seat]["invalid_move"]
            info |= {"won": own > other, "lost": own < other, "opponent_forfeited": forfeited}
            info[f"seat_{self._seat}"] = {"reward": own}
        return "", rewards[self._seat], True, False, info

    def close(self) -> None:
        """Do nothing: a game holds no resource."""
