"""The few tokens that an engine samples from new weights, for the learner to check."""

from env_runners.prompts.chat import Chat, Turn

COMPLETIONS, TOKENS = 4, 8
# Of a long prompt. Without its first tokens, which take much attention, a model rounds badly.
HEAD, TAIL = 32, 96
FIRST_PROMPT = "Here is a short story about a lighthouse keeper. Once upon a time,"


def request(chat: Chat, latest: list[int], context: int) -> tuple[list[int], int]:
    """A prompt, and the most tokens to sample after it.

    It is the text of the engine's latest prompt, since training changes a model most on its task.
    """
    placeholders = chat.stop_ids - chat.eos_ids
    ids = [token for token in latest if token not in placeholders]
    ids = ids or chat.begin(Turn(FIRST_PROMPT)).ids
    length = min(TOKENS, context // 2)
    return (ids[:HEAD] + ids[HEAD:][-TAIL:])[: context - length], length
