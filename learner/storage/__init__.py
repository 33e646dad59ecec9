"""Run folders, checkpoints and model folders. May import `models`, `records` and below."""
