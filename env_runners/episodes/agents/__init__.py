"""The user's own program as an episode: its process, its endpoint, and its calls as token paths."""
