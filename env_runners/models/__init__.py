"""Loads and inspects a model, for engine and learner alike. Imports only `rewards.base`."""
