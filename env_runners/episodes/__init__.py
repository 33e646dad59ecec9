"""The episode loop, envs and tools. Imports `engines`, `prompts`, the records and `rewards`."""
