"""`cohort report`: runs as one HTML page. Imports `monitoring`, `storage` and `settings`."""
