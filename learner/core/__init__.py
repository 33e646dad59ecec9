"""The update, on tensors alone. Needs only torch and transformers."""
