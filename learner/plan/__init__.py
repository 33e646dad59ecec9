"""Turns a config and a cluster into a placement, a memory budget and each actor's spec.

It runs once, at the start, and imports `data`, `monitoring` and the layers below them.
"""
