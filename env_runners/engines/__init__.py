"""Samplers of token ids, behind one interface. Imports the records, `prompts` and `weights`."""
