"""The RLlib Learner and its RLModule. Imports `storage`, `models`, `records` and `core`."""
