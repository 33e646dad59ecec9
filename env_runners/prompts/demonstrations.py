"""Encodes a demonstration as the ids that an episode with those replies would have had."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from env_runners.prompts.chat import Chat, Context, TooLong, Turn
from env_runners.prompts.image_loading import DecodedImage, decode_image
from env_runners.prompts.reply_text import ReplyRenderer
from env_runners.prompts.row_records import Message, Row
from rewards.base.errors import InputError

COMPLETION = "completion"  # the column with the reply to a prompt that is a plain string
MAX_RENDERERS = 256  # Rows may each have their own tools.


class EncodedDemonstration(NamedTuple):
    context: Context
    replies: list[range]  # the indices of each trained reply's ids, its end token included

    @property
    def trained(self) -> list[int]:
        return [index for reply in self.replies for index in reply]


def is_trained(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def count_images(messages: Sequence[Message]) -> int:
    contents = (message.get("content", "") for message in messages)
    return sum(p["type"] == "image" for own in contents if not isinstance(own, str) for p in own)


def first_prompt(row: Row) -> Row:
    """Cut a demonstration down to what comes before its first trained reply."""
    if isinstance(row.prompt, str):
        return row
    asked = row.prompt[: next(n for n, message in enumerate(row.prompt) if is_trained(message))]
    return Row(asked, {}, row.origin, row.images[: count_images(asked)], row.template_kwargs)


@dataclass(frozen=True)
class DemonstrationEncoder:
    """Takes the steps of an episode: the first prompt, then a reply and a further turn by turns."""

    chat: Chat
    _renderers: dict[str, ReplyRenderer] = field(default_factory=dict)  # by a row's keywords

    def encode(self, row: Row, limit: int | None = None) -> EncodedDemonstration:
        """Encode a whole demonstration, or raise TooLong past `limit` tokens."""
        renderer, asked = self._renderer(row), first_prompt(row)
        images = map(decode_image, row.images)
        first = Turn(asked.prompt, [*islice(images, len(asked.images))], row.template_kwargs)
        if isinstance(row.prompt, str):
            rest = [{"role": "assistant", "content": row.columns[COMPLETION]}]
        else:
            rest = row.prompt[len(asked.prompt) :]
            if any(m["role"] == "tool" for m in row.prompt) and not renderer.shows_results:
                raise InputError(
                    "the chat template leaves out tools' results. Use a model that was trained "
                    "with tools, or set chat_template."
                )
        context, replies = self.chat.begin(first, limit=limit), []
        # A plain string and a prefill go straight on, with none of the template's text.
        goes_on = isinstance(self.chat.complete(first).content, str) or first.prefill is not None
        for number, (shown, message) in enumerate(_turns(rest, images)):
            if number:
                context = renderer.chat.append_turn(context, shown, limit=limit)
            if goes_on and not number:
                text, end = self._continuation(renderer, first, message)
            else:
                text, end = renderer.render(message)
            ids = [*self.chat.reply_ids(context, text, limit), end]
            start, context = len(context.ids), context._replace(ids=context.ids + ids)
            replies += [range(start, len(context.ids))] if is_trained(message) else []
        if limit is not None and len(context.ids) > limit:
            raise TooLong
        return EncodedDemonstration(context, replies)

    def _continuation(
        self, renderer: ReplyRenderer, first: Turn, message: Message
    ) -> tuple[str, int]:
        text = renderer.without_end(message.get("content", ""))
        if not text.strip() or message.get("tool_calls"):
            raise InputError("the completion must be some text. Fill it in or remove the row.")
        plain = first.prefill is None
        return text, renderer.end_token if plain else renderer.render(message | {"content": "."})[1]

    def _renderer(self, row: Row) -> ReplyRenderer:
        if (key := json.dumps(row.template_kwargs, default=repr)) not in self._renderers:
            if len(self._renderers) >= MAX_RENDERERS:
                self._renderers.clear()
            self._renderers[key] = ReplyRenderer(self.chat.with_kwargs(row.template_kwargs))
        return self._renderers[key]


def _turns(
    messages: list[Message], images: Iterator[DecodedImage]
) -> Iterator[tuple[Turn, Message]]:
    """Yield each reply up to the last trained one, with what the model is shown before it."""
    last = max(index for index, message in enumerate(messages) if is_trained(message))
    shown: list[Message] = []
    for message in messages[: last + 1]:
        if message["role"] != "assistant":
            shown.append(message)
        elif count_images([message]):
            raise InputError("a reply has an image, which no model can write. Remove it.")
        else:
            yield Turn(shown, [*islice(images, count_images(shown))]), message
            shown = []
