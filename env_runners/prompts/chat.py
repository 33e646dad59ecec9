"""Encodes prompts and observations with the chat template, and decodes sampled ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from env_runners.prompts.image_inputs import ImageInputs
from env_runners.prompts.image_loading import DecodedImage
from env_runners.prompts.messages import IMAGE_MARK, marked_parts, text_of
from env_runners.prompts.row_records import Message
from env_runners.prompts.turn_delimiters import MASK, TurnSeparators
from env_runners.prompts.vision_processor import Memo, Vision
from rewards.base.errors import InputError
from rewards.reasoning import unclosed_opener

_ROLES = ("system", "user", "assistant", "tool")
TAIL = 16  # tokens, enough to hold any marker that opens a thought
CHARS_PER_TOKEN = 6  # for each token; few texts average more


class TooLong(Exception):
    """The context would exceed its token limit."""


class Turn(NamedTuple):
    """The next input to the model. A string is used as it is, without the chat template."""

    content: str | list[Message]
    images: Sequence[DecodedImage] = ()
    template_kwargs: Mapping[str, Any] = {}  # the row's, which override the run's

    @property
    def prefill(self) -> str | None:
        """The text of the last message, if that is the assistant's."""
        last = self.messages[-1]
        return text_of(last) if last["role"] == "assistant" else None

    @property
    def messages(self) -> list[Message]:
        if not isinstance(self.content, str):
            return self.content
        parts = [*({"type": "image"} for _ in self.images), {"type": "text", "text": self.content}]
        if IMAGE_MARK in self.content:
            parts = marked_parts(self.content)
        return [{"role": "user", "content": parts if self.images else self.content}]


class Context(NamedTuple):
    """The ids and images that the model has read and written so far."""

    ids: list[int]
    visual: ImageInputs | None = None


@dataclass(frozen=True)
class Chat:
    """A tokenizer, with a run's settings for its chat template."""

    tokenizer: Any
    eos_ids: frozenset[int]
    system_prompt: str | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    vision: Vision | None = None
    prefills: bool = False  # whether a chat's last assistant message is to be continued

    @cached_property
    def turns(self) -> TurnSeparators:
        return TurnSeparators(self.tokenizer, self.render)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The EOS ids and image placeholders: no model can read a placeholder with no image."""
        return self.eos_ids | (self.vision.reserved_ids if self.vision else frozenset())

    def complete(self, turn: Turn) -> Turn:
        """Add the system prompt and the images' places to a first turn."""
        content = turn.content
        if isinstance(content, str):
            if not turn.images or (self.vision and self.vision.placeholder in content):
                return turn
            if IMAGE_MARK in content and self._is_templated(content):
                return turn._replace(content=content.replace(IMAGE_MARK, self._image_text))
            content = turn.messages
        if self.system_prompt is not None and content[0]["role"] != "system":
            content = [{"role": "system", "content": self.system_prompt}, *content]
        return turn._replace(content=content)

    def begin(self, turn: Turn, memo: Memo | None = None, limit: int | None = None) -> Context:
        """Encode an episode's first turn. Raises TooLong past `limit` tokens."""
        content, images, own = self.complete(turn)
        if not isinstance(content, str):  # A template writes its own special tokens.
            if turn.prefill is not None and not self.prefills:
                raise InputError(
                    "the chat ends with an assistant message, which would show the model its "
                    "answer. Move that to a column of its own or, if the model should go on from "
                    "it, set continue_final_message: true."
                )
            continues = turn.prefill is not None
            text = self.with_kwargs(own).render(content, continues=continues)
            if "tools" in own:
                without_tools = self.with_kwargs({**own, "tools": None})
                bare = without_tools.render(content, continues=continues)
                self._check_tools(own["tools"], text, bare)
            return self.append(Context([]), text, images, memo, limit)
        if not all(tool["function"]["name"] in content for tool in own.get("tools", ())):
            raise InputError(
                "the prompt is a string that is used as it is, so the column 'tools' would be "
                "left out. Give the prompt as messages."
            )
        opened = content.startswith(self.tokenizer.decode(self._bos_ids))
        return self.append(Context([] if opened else self._bos_ids), content, images, memo, limit)

    def append_turn(
        self, context: Context, turn: Turn, memo: Memo | None = None, limit: int | None = None
    ) -> Context:
        """Close the reply that `context` ends in, and append `turn`."""
        messages, chat = turn.messages, self.with_kwargs(turn.template_kwargs)
        answers = "tools" in chat.template_kwargs and messages and messages[0]["role"] == "tool"
        before = chat.turns.before_results if answers else chat.turns.before
        text = before(messages, context.ids[-1], self.eos_ids)
        return self.append(context, text, turn.images, memo, limit)

    def reply_ids(self, context: Context, text: str, limit: int | None = None) -> list[int]:
        """Tokenise a text as a model would write it after `context`, whose ids stay as they are."""
        if limit is not None and self._prefix_too_long(text, limit - len(context.ids)):
            raise TooLong
        if self.vision and self.vision.placeholder in text:
            raise InputError(f"a reply has {self.vision.placeholder}, which no model can write.")
        # Some tokenizers put a space before a text that stands alone.
        for before in filter(None, [self.tokenizer.decode(context.ids[-1:]), "\n"]):
            known, ids = self._ids(before), self._ids(before + text)
            if ids[: len(known)] == known:
                return ids[len(known) :]
        return self._ids(text)

    def decode(self, ids: Sequence[int]) -> str:
        """Decode without BOS, EOS and padding. Other special tokens mark thoughts and calls."""
        kept = [token for token in ids if token not in self.skipped_ids]
        return str(self.tokenizer.decode(kept))

    def reply(self, prompt: list[int], ids: list[int], prefill: str = "") -> str:
        """Decode the sampled `ids`, and prepend the part of the reply that was in the prompt.

        That is a prefill, or the opener of a thought that never closes, which would otherwise pass
        for an answer.
        """
        if prefill:  # On its own, the first token could lose its space.
            before = self.decode(prompt[-TAIL:])
            ending = "" if before.endswith(prefill[-1]) else prefill[len(prefill.rstrip()) :]
            added = self.decode(prompt[-TAIL:] + ids)[len(before) :]
            return prefill.removesuffix(ending) + added
        text = self.decode(ids)
        return unclosed_opener(self.decode(prompt[-TAIL:]), text) + text

    def with_kwargs(self, own: Mapping[str, Any]) -> "Chat":
        return replace(self, template_kwargs={**self.template_kwargs, **own}) if own else self

    def _check_tools(self, tools: list[dict[str, Any]], text: str, bare: str) -> None:
        """Refuse a row's tools if `text` doesn't show them, or the run's own tools lack one."""
        names = [tool["function"]["name"] for tool in tools]
        if text == bare or not all(name in text for name in names):
            raise InputError(
                "the column 'tools' has schemas, but the model's chat template doesn't describe "
                "tools. Use a model that was trained with tools, set chat_template, or keep the "
                "column for reward functions alone with `columns: {other_tools: tools}`."
            )
        known = self.template_kwargs.get("tools") or ()
        ours = [tool.get("function", tool)["name"] for tool in known]
        if ours and (unknown := [name for name in names if name not in ours]):
            raise InputError(
                f"the column 'tools' offers {unknown[0]}, but the run's tools are "
                f"{', '.join(ours)}, so every call to it would fail. Add it to them."
            )

    @cached_property
    def skipped_ids(self) -> frozenset[int]:
        own = (getattr(self.tokenizer, f"{name}_token_id") for name in ("bos", "pad", "unk"))
        return self.stop_ids | {token for token in own if token is not None}

    def _is_templated(self, text: str) -> bool:
        return any(self.tokenizer.decode([token]) in text for token in self.eos_ids)

    @cached_property
    def _image_text(self) -> str:
        """The text that the template writes for an image: its placeholder, or more."""
        parts = marked_parts(f"{MASK}{IMAGE_MARK}{MASK}")
        text = self.render([{"role": "user", "content": parts}]).split(MASK)[1]
        placeholder = self.vision.placeholder if self.vision else ""
        return text if placeholder in text else placeholder

    def append(
        self,
        context: Context,
        text: str,
        images: Sequence[DecodedImage],
        memo: Memo | None,
        limit: int | None,
    ) -> Context:
        """Tokenise a text and its images onto `context`. Raises TooLong past `limit` tokens."""
        if limit is not None and self._prefix_too_long(text, limit - len(context.ids)):
            raise TooLong
        if self.vision is None and images:
            raise InputError("there is an image, but model_id isn't a vision-language model.")
        if self.vision and (places := text.count(self.vision.placeholder)) != len(images):
            raise InputError(
                f"the prompt has {places} of the placeholder {self.vision.placeholder} and "
                f"{len(images)} images. Give one image for each placeholder."
            )
        memo = {} if memo is None else memo
        if self.vision and images:
            longer = Context(*self.vision.append(*context, text, images, memo))
        else:
            if text not in memo:
                memo[text] = self._ids(text)
            longer = Context(context.ids + memo[text], context.visual)
        if limit is not None and len(longer.ids) > limit:
            raise TooLong
        return longer

    def _prefix_too_long(self, text: str, budget: int) -> bool:
        """Whether a prefix of the text is over budget. Tokenising megabytes would take seconds."""
        most = max(0, budget) + TAIL  # A word that is cut may take more tokens than when whole.
        size = CHARS_PER_TOKEN * most
        while size < len(text):
            if len(self._ids(text[:size])) > most:
                return True
            size *= 2
        return False

    @cached_property
    def _bos_ids(self) -> list[int]:
        """The ids that the tokenizer puts before a text, without any EOS that it puts after."""
        marked = self.tokenizer("a")["input_ids"]
        return list(marked[: marked.index(self._ids("a")[0])])

    def _ids(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def render(
        self, messages: list[Message], add_generation_prompt: bool = True, continues: bool = False
    ) -> str:
        if self.tokenizer.chat_template is None:
            raise InputError(
                "the prompt is a chat, but the model has no chat template. Set chat_template, or "
                "give plain strings in a column named prompt."
            )
        # transformers raises ValueError if the template leaves out what is to be continued.
        refusals: Any = (TemplateError, TypeError, *[ValueError] * continues)
        try:
            text = self._template(
                list(map(self._adapt_content, messages)), add_generation_prompt, continues
            )
        except refusals as error:
            raise InputError(f"the chat template refused the messages: {error}") from None
        for message in messages:
            if message["role"] not in _ROLES and text_of(message).strip() not in text:
                raise InputError(
                    f"the chat template leaves out messages of the role {message['role']!r}. "
                    f"Use one of {', '.join(_ROLES)}."
                )
        return text

    def _template(
        self, messages: list[Message], add_generation_prompt: bool = True, continues: bool = False
    ) -> str:
        options = {"add_generation_prompt": add_generation_prompt, **self.template_kwargs}
        if continues:
            options |= {"add_generation_prompt": False, "continue_final_message": True}
        return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **options))

    def _adapt_content(self, message: Message) -> Message:
        """Convert a message's content to what the template reads: a string or a list of parts."""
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
