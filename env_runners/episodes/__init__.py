"""Runs episodes of envs, tools and agents. Imports `engines`, the layers below, and `rewards`."""
