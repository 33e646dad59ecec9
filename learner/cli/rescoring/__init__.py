"""`cohort rescore`. Imports the layers below `cli`, and loads no model."""
