"""Config and cluster to placement, memory and specs. Imports `data`, `monitoring` and below."""
