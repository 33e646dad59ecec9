"""The optimizer, and offloading to host memory. Imports `parallel`."""
