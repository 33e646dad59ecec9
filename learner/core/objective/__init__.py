"""Advantages, losses and what narrows their log-probs. Imports `samples` and the metrics."""
