"""Envs from the field's catalogues. Imports the modules of `episodes` that an env needs."""
