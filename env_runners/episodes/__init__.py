"""Runs episodes of envs, tools and agents. Imports `engines`, `prompts`, records and `rewards`."""
