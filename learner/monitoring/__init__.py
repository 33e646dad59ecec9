"""Metrics, warnings, trackers and logs. May import `records`, `core` and `settings`."""
