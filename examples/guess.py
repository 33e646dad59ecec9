"""A game of several turns: find a number in three guesses."""

import re

import gymnasium as gym


class Guess(gym.Env):
    observation_space = action_space = gym.spaces.Text(1000)

    def __init__(self, highest=5):
        self.highest = highest

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.secret = self.np_random.integers(1, self.highest + 1)
        return f"Guess my number, from 1 to {self.highest}.", {}

    def step(self, action):
        if not (number := re.search(r"\d+", action)):
            return "Say a number.", 0.0, False, False, {"invalid_action": True}
        guess = int(number[0])
        if guess == self.secret:
            return "", 1.0, True, False, {}
        return "Higher." if guess < self.secret else "Lower.", 0.0, False, False, {}
