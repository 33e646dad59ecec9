"""Run folders, checkpoints and model folders. Imports `models`, `records` and `settings`."""
