"""Prompts and observations to token ids, and token ids to text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from env_runners.prompts.images import Photo
from env_runners.prompts.messages import text_of
from env_runners.prompts.pictures import Visual
from env_runners.prompts.row import Message
from env_runners.prompts.vision import Memo, Vision
from rewards.errors import InputError

_ROLES = ("system", "user", "assistant", "tool")
_REPLY = "COHORT0REPLY"


class Turn(NamedTuple):
    """What the model is shown next. A string is used as it is, without the chat template."""

    content: str | list[Message]
    photos: Sequence[Photo] = ()

    @property
    def messages(self) -> list[Message]:
        if not isinstance(self.content, str):
            return self.content
        parts = [*({"type": "image"} for _ in self.photos), {"type": "text", "text": self.content}]
        return [{"role": "user", "content": parts if self.photos else self.content}]


class Context(NamedTuple):
    """All that the model has read and written so far."""

    ids: list[int]
    visual: Visual | None = None


@dataclass(frozen=True)
class Chat:
    """A tokenizer, with a run's settings for its chat template."""

    tokenizer: Any
    eos_ids: frozenset[int]
    system_prompt: str | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    vision: Vision | None = None

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """A sampled image placeholder ends an episode: no model can read one with no image."""
        return self.eos_ids | (self.vision.reserved_ids if self.vision else frozenset())

    def complete(self, turn: Turn) -> Turn:
        """A first turn as the model will get it."""
        content = turn.content
        if isinstance(content, str):
            if not turn.photos or (self.vision and self.vision.placeholder in content):
                return turn
            content = turn.messages
        if self.system_prompt is not None and content[0]["role"] != "system":
            content = [{"role": "system", "content": self.system_prompt}, *content]
        return Turn(content, turn.photos)

    def begin(self, turn: Turn, memo: Memo | None = None) -> Context:
        content, photos = self.complete(turn)
        if not isinstance(content, str):  # A template writes its own special tokens.
            return self._append(Context([]), self.render(content), photos, memo)
        opened = content.startswith(self.tokenizer.decode(self._opening))
        return self._append(Context([] if opened else self._opening), content, photos, memo)

    def follow(self, context: Context, turn: Turn, memo: Memo | None = None) -> Context:
        """Closes the reply that `context` ends in, and adds `turn`.

        The real history isn't rendered, since templates rewrite it: some drop earlier reasoning.
        """
        stand_in = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}]
        text = self.render(stand_in + turn.messages).partition(_REPLY)[2]
        if context.ids[-1] in self.eos_ids:
            text = text.removeprefix(self.tokenizer.decode(context.ids[-1:]))
        return self._append(context, text, turn.photos, memo)

    def decode(self, ids: Sequence[int]) -> str:
        # An EOS id that only the generation config lists may not be marked as special.
        kept = [token for token in ids if token not in self.stop_ids]
        return str(self.tokenizer.decode(kept, skip_special_tokens=True))

    def _append(
        self, context: Context, text: str, photos: Sequence[Photo], memo: Memo | None
    ) -> Context:
        if self.vision is None and photos:
            raise InputError("there is an image, but model_id isn't a vision-language model.")
        if self.vision and (places := text.count(self.vision.placeholder)) != len(photos):
            raise InputError(
                f"the prompt has {places} of the placeholder {self.vision.placeholder} and "
                f"{len(photos)} images. Give one image for each placeholder."
            )
        memo = {} if memo is None else memo
        if self.vision and photos:
            return Context(*self.vision.append(*context, text, photos, memo))
        if text not in memo:
            memo[text] = self._ids(text)
        return Context(context.ids + memo[text], context.visual)

    @cached_property
    def _opening(self) -> list[int]:
        """What the tokenizer puts before a text. An EOS that it puts after has no place here."""
        marked = self.tokenizer("a")["input_ids"]
        return list(marked[: marked.index(self._ids("a")[0])])

    def _ids(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def render(self, messages: list[Message], add_generation_prompt: bool = True) -> str:
        if self.tokenizer.chat_template is None:
            raise InputError(
                "the prompt is a chat, but the model has no chat template. Set chat_template, or "
                "give plain strings in a column named prompt."
            )
        try:
            text = self._template(list(map(self._shaped, messages)), add_generation_prompt)
        except (TemplateError, TypeError) as error:
            raise InputError(f"the chat template refused the messages: {error}") from None
        for message in messages:
            if message["role"] not in _ROLES and text_of(message).strip() not in text:
                raise InputError(
                    f"the chat template leaves out messages of the role {message['role']!r}. "
                    f"Use one of {', '.join(_ROLES)}."
                )
        return text

    def _template(self, messages: list[Message], add_generation_prompt: bool = True) -> str:
        options = {"add_generation_prompt": add_generation_prompt, **self.template_kwargs}
        return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **options))

    def _shaped(self, message: Message) -> Message:
        """Some templates read only lists of parts, and others would print such a list."""
        content = message.get("content", "")
        if self._takes_parts and isinstance(content, str):
            return message | {"content": [{"type": "text", "text": content}]}
        if not self._takes_parts and not isinstance(content, str):
            placeholder = self.vision.placeholder if self.vision else ""
            return message | {"content": "".join(part.get("text", placeholder) for part in content)}
        return message

    @cached_property
    def _takes_parts(self) -> bool:
        if self.vision is None:
            return False
        try:
            text = self._template([{"role": "user", "content": [{"type": "image"}]}])
        except (TemplateError, TypeError):
            return False
        return self.vision.placeholder in text
