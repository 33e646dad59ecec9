"""Prompts in, scored groups out. Nothing here is public."""
