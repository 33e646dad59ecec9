"""The RLlib Learner and its RLModule. Imports `models`, `records` and `core`."""
