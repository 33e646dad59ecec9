"""The built-in reward functions. They may import the rest of `rewards`."""
