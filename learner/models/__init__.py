"""Inspects a model, its adapters and its tensors. May import `core` and `settings`."""
