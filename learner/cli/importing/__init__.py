"""`cohort import`: converts TRL's and verl's configs, and never runs anything in them.

Imports `data` and `settings`.
"""
