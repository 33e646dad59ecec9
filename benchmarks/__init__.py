"""Measurements behind docs/speed.md. Each module runs with `python -m`."""
