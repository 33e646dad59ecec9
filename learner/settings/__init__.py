"""The keys, each declared once, and config files. Imports only `rewards`, and nothing heavy."""
