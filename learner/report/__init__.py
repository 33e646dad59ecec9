"""`cohort report`: runs as one HTML page. Imports nothing heavy."""
