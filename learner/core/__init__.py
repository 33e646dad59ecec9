"""The update, on tensors alone. Imports torch and transformers, and neither Ray nor vLLM."""
