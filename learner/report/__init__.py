"""`cohort report`: runs as one HTML page. May import `monitoring`, `storage` and below."""
