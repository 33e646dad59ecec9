"""The built-in reward functions. Imports any of `rewards` but the scorer."""
