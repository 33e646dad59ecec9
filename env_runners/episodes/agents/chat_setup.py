"""The run's chat with a request's tools, and the prompts and grammars that follow from it."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

from env_runners.engines.grammar import Grammar
from env_runners.episodes.agents.grammars.reply_formats import ReplyFormats
from env_runners.episodes.agents.grammars.schemas import enforceable
from env_runners.episodes.agents.requests import ChatRequest, Constraint, RequestError
from env_runners.episodes.tool_calls import ToolCallParser, described
from env_runners.episodes.tool_templates import find_call_parser
from env_runners.prompts.chat import Chat
from rewards.base.errors import InputError, error_context

SETUPS_KEPT, FORMATS_KEPT = 256, 16


class ChatSetup:
    """The run's chat, with a request's tools and template keywords."""

    def __init__(self, chat: Chat, text: str) -> None:
        self.text, (self.schemas, keywords) = text, json.loads(text)
        options = chat.template_kwargs | keywords | described(self.schemas)
        self.chat = replace(chat, template_kwargs=options)
        self.reply_format = lru_cache(FORMATS_KEPT)(self._reply_format)

    @cached_property
    def parser(self) -> ToolCallParser | None:
        return find_call_parser(self.chat, self.schemas) if self.schemas else None

    def _reply_format(self, wanted: Constraint) -> str:
        """Describe the allowed replies to xgrammar."""
        answer, tools = json.loads(wanted.schema), {}
        with error_context("the reply's format"):
            answer = None if answer is None else enforceable(answer, wanted.is_strict)
        for name in wanted.tools:
            with error_context(f"the tool {name}"):
                parameters = {"type": "object"} | self.schemas[name]["parameters"]
                tools[name] = enforceable(parameters, name in wanted.strict_tools)
        own = ReplyFormats(self.chat).allowing(answer, tools, wanted.may_answer, wanted.several)
        return json.dumps({"type": "structural_tag", "format": own})


class ChatSetups:
    """What all episodes of a runner share: recent setups, and the compiler of grammars."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._cached: Callable[[str], ChatSetup] = lru_cache(SETUPS_KEPT)(partial(ChatSetup, chat))

    def of(self, request: ChatRequest) -> ChatSetup:
        return self._cached(request.setup)

    @cached_property
    def compiler(self) -> Any:
        from env_runners.episodes.agents.grammars.compiler import (
            GrammarCompiler,  # Few runs need it.
        )

        return GrammarCompiler(self._chat)

    async def grammar(self, setup: ChatSetup, wanted: Constraint) -> Grammar:
        try:
            return await self.compiler.compile(setup.reply_format(wanted))
        except (InputError, RecursionError) as error:
            param = "tools" if wanted.schema == "null" else "response_format"
            raise RequestError(
                f"The schema can't be used: {error}", "invalid_schema", param
            ) from None

    def close(self) -> None:
        if "compiler" in vars(self):
            self.compiler.close()
