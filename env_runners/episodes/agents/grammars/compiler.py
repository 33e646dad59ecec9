"""Compiles grammars in a process of its own, since xgrammar can't be interrupted."""

import asyncio
import re
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache
from typing import Any

import xgrammar
from loky import ProcessPoolExecutor
from loky.process_executor import TerminatedWorkerError

from env_runners.engines.grammar import Grammar, WellFormedTokens
from env_runners.episodes.agents.grammars import compiler_process
from env_runners.prompts.chat import Chat
from rewards.base.errors import InputError

TIMEOUT_S = 30.0
MAX_BYTES = 1 << 20  # of a grammar's schemas
GRAMMARS_KEPT = 64


class GrammarCompiler:
    """Compiles one grammar at a time, and keeps the latest results, refusals included."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._thread = ThreadPoolExecutor(1, "grammars")
        self._process: ProcessPoolExecutor | None = None
        self._submit = lru_cache(GRAMMARS_KEPT)(self._start)

    @cached_property
    def _vocabulary(self) -> Any:
        """The tokens' bytes. Those that a reply's text leaves out, such as BOS, have none."""
        chat, ends = self._chat, sorted(self._chat.eos_ids)
        if not ends:
            raise InputError("the model has no end token.")
        own = xgrammar.TokenizerInfo.from_huggingface(chat.tokenizer, stop_token_ids=ends)
        skipped = chat.skipped_ids - chat.eos_ids
        tokens = [b"" if n in skipped else data for n, data in enumerate(own.decoded_vocab)]
        return xgrammar.TokenizerInfo(tokens, stop_token_ids=ends)

    @cached_property
    def _well_formed(self) -> WellFormedTokens:
        return WellFormedTokens([*self._vocabulary.decoded_vocab], self._chat.eos_ids)

    async def compile(self, text: str) -> Grammar:
        """Compile a structural tag. Raises InputError if that fails or takes too long."""
        if len(text) > MAX_BYTES:
            raise InputError(f"it is over {MAX_BYTES >> 20} MiB.")
        result = await asyncio.shield(asyncio.wrap_future(self._submit(text)))
        if isinstance(result, str):
            raise InputError(result)
        return result

    def _start(self, text: str) -> Future[Grammar | str]:
        return self._thread.submit(self._compile, text)

    def _compile(self, text: str) -> Grammar | str:
        if self._process is None:
            start = {
                "initializer": compiler_process.begin,
                "initargs": [self._vocabulary.serialize_json()],
            }
            self._process = ProcessPoolExecutor(1, **start)
        self._process.submit(int).result()  # Its start isn't timed, and loky may restart it.
        try:
            compiled = self._process.submit(compiler_process.compile_tag, text).result(TIMEOUT_S)
        except (TimeoutError, TerminatedWorkerError):
            self._end_process()
            return f"compiling it took over {TIMEOUT_S:g} s, or crashed. Make it simpler."
        except RuntimeError as error:
            return re.sub(
                r"^\[.*?\] \S+: ", "", str(error)
            ).strip()  # less its time and source line
        own = xgrammar.CompiledGrammar.deserialize_json(compiled, self._vocabulary)
        return Grammar(own, self._well_formed)

    def _end_process(self) -> None:
        process, self._process = self._process, None
        if process:
            process.shutdown(kill_workers=True)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._end_process()
