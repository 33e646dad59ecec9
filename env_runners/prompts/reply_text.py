"""Finds the text that a model would have to sample, for its reply to be a given message."""

import re
from collections import Counter
from functools import cached_property

from env_runners.prompts.chat import Chat, Context, Turn
from env_runners.prompts.row_records import Message
from env_runners.prompts.turn_delimiters import MASK, REPLY, calling, shared_length
from rewards.base.errors import InputError
from rewards.reasoning import (
    CLOSERS,
    after_thinking,
    split_thought,
    unclosed_opener,
    without_markers,
)

THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")  # Each template reads one of them.
_QUESTION = {"role": "user", "content": "COHORT0QUESTION"}
_RESULT = {"role": "tool", "content": "COHORT0RESULT"}
_MARKER_START = re.compile(r"[<\[][^<>\[\]\s]*$")


class ReplyRenderer:
    """Renders each reply as the last message of a dummy chat, where templates keep a thought."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self._end_tokens = {chat.tokenizer.decode([token]): token for token in sorted(chat.eos_ids)}

    def render(self, message: Message) -> tuple[str, int]:
        """Return the text that follows the generation prompt, and the token that ends it."""
        thought, answer = _split(self.without_end(message.get("content", "")), message)
        calls = message.get("tool_calls", [])
        self._refuse_end(f"{thought} {calls}")
        bare = {"role": "assistant", "content": answer.lstrip() if thought else answer}
        bare |= {"tool_calls": calls} if calls else {}
        if not (answer.strip() or calls):
            raise InputError("an assistant message is empty. Fill it in or remove the row.")
        text = self._written(bare)
        if thought:
            text = self._with_thought(bare, text, thought + answer.removesuffix(answer.lstrip()))
        if opener := unclosed_opener(self._prompt, ""):
            text = re.sub(rf"^\s*{re.escape(opener)}\n?", "", text)
            text = text if CLOSERS[opener] in text else f"\n{CLOSERS[opener]}\n\n{text}"
        _check_whole(text, answer, calls)
        if ends := sorted((text.index(end), end) for end in self._end_tokens if end in text):
            return text[: ends[0][0]], self._end_tokens[ends[0][1]]
        return text.removesuffix(self._after(REPLY).partition(MASK)[2]), self._opening_next(calls)

    def without_end(self, content: str) -> str:
        """Remove an end token that a reply was saved with, and refuse one inside it."""
        for end in self._end_tokens:
            if content.rstrip().endswith(end):
                content = content.rstrip().removesuffix(end)
        self._refuse_end(content)
        return content

    def _refuse_end(self, text: str) -> None:
        if end := next((end for end in self._end_tokens if end in text), ""):
            raise InputError(f"a reply has {end} inside it, where sampling would stop. Remove it.")

    @cached_property
    def end_token(self) -> int:
        """The token that ends a reply where no template says which."""
        own = self.chat.tokenizer.eos_token_id
        if not self.chat.eos_ids:
            raise InputError("model_id has no end token. Set eos_token in its tokenizer.")
        return int(own if own in self.chat.eos_ids else min(self.chat.eos_ids))

    @cached_property
    def shows_results(self) -> bool:
        ids = self.chat.append_turn(Context([0]), Turn([_RESULT])).ids
        return _RESULT["content"] in self.chat.tokenizer.decode(ids)

    def _after(self, *messages: Message, prompts: bool = False) -> str:
        text = self.chat.render([_QUESTION, *messages], add_generation_prompt=prompts)
        return text.rpartition(_QUESTION["content"])[2]

    @cached_property
    def _prompt(self) -> str:
        return self._after(prompts=True)

    @cached_property
    def _header(self) -> str:
        """The part of the prompt that the template also writes before a finished reply."""
        return self._prompt[: shared_length(self._prompt, self._after(REPLY))]

    def _written(self, message: Message) -> str:
        whole = self._after(message)
        if whole.startswith(self._prompt):
            return whole.removeprefix(self._prompt)
        header = whole[: shared_length(whole, self._header)]
        return whole.removeprefix(_MARKER_START.sub("", header))

    def _with_thought(self, bare: Message, plain: str, thought: str) -> str:
        """Put a thought before a reply: as the template does, or else as it was written."""
        words = without_markers(thought)
        if self._prompt.rstrip().endswith(tuple(CLOSERS.values())):
            if words:
                raise InputError(
                    "a reply has a thought, but the chat template closes the thought before the "
                    "model writes. Turn thinking on in chat_template_kwargs, or remove the thought."
                )
            return plain
        if (own := self._written(bare | dict.fromkeys(THOUGHT_FIELDS, words))) != plain:
            return own
        space = plain.removesuffix(plain.lstrip())
        return space + thought + (split_thought(plain)[1] or plain).lstrip()

    def _opening_next(self, calls: list[Message]) -> int:
        """The end token of a template that closes no reply, but opens the next turn with one."""
        reply = calling([("tool", {"a": MASK})]) if calls else REPLY
        following = _RESULT if calls else {"role": "user", "content": "?"}
        text = self._after(reply, following).partition(MASK)[2]
        found = sorted((text.index(end), t) for end, t in self._end_tokens.items() if end in text)
        return found[0][1] if found else self.end_token


def _split(content: str, message: Message) -> tuple[str, str]:
    """Return a message's thought, with its markers, and the rest of its text."""
    thought, rest = split_thought(content)
    if thought.endswith(tuple(CLOSERS.values())):
        return thought, after_thinking(content)
    if field := next((message[name] for name in THOUGHT_FIELDS if message.get(name)), None):
        return f"<think>\n{str(field).strip()}\n</think>\n\n", content.lstrip()
    return "", thought + rest


def _check_whole(text: str, answer: str, calls: list[Message]) -> None:
    """Refuse a reply of which the template has left something out, as many do in silence."""
    names = Counter(call["function"]["name"] for call in calls)
    if any(text.count(name) < count for name, count in names.items()):
        raise InputError(
            f"the chat template leaves out {'some of ' * (len(calls) > 1)}a reply's tool calls. "
            "Use a model that was trained with tools, or set chat_template."
        )
    if "".join(answer.split()) not in "".join(text.split()):
        raise InputError(
            f"the chat template leaves out the text of a reply{' beside its calls' * bool(calls)}. "
            "Remove that text, or set chat_template."
        )
