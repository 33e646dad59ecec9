"""The three APIs that an agent may speak. Each has a `read` and a `ReplyWriter`."""
