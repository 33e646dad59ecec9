"""The built-in reward functions. They import `rewards.errors` and `rewards.workers`."""
