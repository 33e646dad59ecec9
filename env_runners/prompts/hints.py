"""Adds a hint to a prompt, for a teacher to read."""

from env_runners.prompts.chat import Turn


def with_hint(turn: Turn, hint: str) -> Turn:
    """Put a hint after the last user message's text, or before a prompt that is a plain string."""
    if isinstance(turn.content, str):
        return turn._replace(content=f"{hint}\n\n{turn.content}")
    messages = list(turn.content)
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    last = users[-1] if users else 0
    content, added = messages[last].get("content", ""), f"\n\n{hint}"
    longer = content + (added if isinstance(content, str) else [{"type": "text", "text": added}])
    messages[last] = messages[last] | {"content": longer}
    return turn._replace(content=messages)
