"""Runs what a model writes, in bubblewrap or a hosted sandbox. Imports only `base`."""
