"""Runs the user's agent as an episode: its process, its endpoint and its token paths."""
