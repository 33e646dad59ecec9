"""Prompts to token ids, and token ids to text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from env_runners.data.row import Message

_ROLES = ("system", "user", "assistant", "tool")
_REPLY = "COHORT0REPLY"


@dataclass(frozen=True)
class Chat:
    """A tokenizer, with a run's settings for its chat template."""

    tokenizer: Any
    eos_ids: frozenset[int]
    system_prompt: str | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    def with_system(self, prompt: str | list[Message]) -> str | list[Message]:
        """Adds the system prompt to messages that bring none."""
        if isinstance(prompt, str) or self.system_prompt is None or prompt[0]["role"] == "system":
            return prompt
        return [{"role": "system", "content": self.system_prompt}, *prompt]

    def encode(self, prompt: str | list[Message]) -> list[int]:
        prompt = self.with_system(prompt)
        if not isinstance(prompt, str):
            # A template writes its own special tokens.
            return self._ids(self._render(prompt))
        ids = self._ids(prompt)
        return ids if ids[: len(self._opening)] == self._opening else self._opening + ids

    def encode_turn(self, messages: list[Message], last_id: int) -> list[int]:
        """What goes between a sampled reply, which ended in `last_id`, and the next one.

        The real history isn't rendered, since templates rewrite it: some drop earlier reasoning.
        """
        stand_in = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}]
        ids = self._ids(self._render(stand_in + messages).partition(_REPLY)[2])
        return ids[1:] if last_id in self.eos_ids and ids[:1] == [last_id] else ids

    def decode(self, ids: Sequence[int]) -> str:
        # An EOS id that only the generation config lists may not be marked as special.
        kept = [token for token in ids if token not in self.eos_ids]
        return str(self.tokenizer.decode(kept, skip_special_tokens=True))

    @cached_property
    def _opening(self) -> list[int]:
        """What the tokenizer puts before a text. An EOS that it puts after has no place here."""
        marked = self.tokenizer("a")["input_ids"]
        return list(marked[: marked.index(self._ids("a")[0])])

    def _ids(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _render(self, messages: list[Message]) -> str:
        if self.tokenizer.chat_template is None:
            raise ValueError(
                "the prompt is a chat, but the model has no chat template. Set chat_template, or "
                "give plain strings in a column named prompt."
            )
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **self.template_kwargs
            )
        except TemplateError as error:
            raise ValueError(f"the chat template refused the messages: {error}") from None
        for message in messages:
            if message["role"] not in _ROLES and message["content"].strip() not in text:
                raise ValueError(
                    f"the chat template leaves out messages of the role {message['role']!r}. "
                    f"Use one of {', '.join(_ROLES)}."
                )
        return text
