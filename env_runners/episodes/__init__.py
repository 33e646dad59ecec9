"""Episodes, of envs, tools and agents. Imports `engines`, `prompts`, the records and `rewards`."""
