"""Inspecting a model, its adapters and its tensors. Imports only `settings` of this package."""
