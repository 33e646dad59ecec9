"""vLLM and transformers behind one interface. Imports the records and all that they import."""
