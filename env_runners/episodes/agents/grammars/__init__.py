"""From a request's schemas and tools to a compiled grammar. Imports `episodes` and below."""
