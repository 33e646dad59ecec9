"""Metrics, diagnoses, trackers and logs. Imports `records`, `core` and `settings`."""
