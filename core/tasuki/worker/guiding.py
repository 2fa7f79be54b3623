"""Compiles grammars away from the engine's thread and from the event loop."""

import asyncio
import functools

from tasuki.model.grammars import BadGrammar, Compiled, Grammars, Matcher
from tasuki.model.spellings import Spellings
from tasuki.model.text_files import TextFiles

KEPT = 16  # an app sends the same few again and again


class Guides:
    def __init__(self, files: TextFiles, vocabulary: int) -> None:
        """It is made at the start, since reading a vocabulary holds the GIL."""
        self._grammars = None
        if files.tokenizer:
            spellings = Spellings.read(files.tokenizer, vocabulary)
            if endings := spellings.endings(
                files.eos_tokens, files.special_tokens.get("eos_token")
            ):
                self._grammars = Grammars(spellings, endings)
        self._compiled = functools.lru_cache(KEPT)(self._compile)

    async def make(self, grammar: str) -> Matcher:
        """Those who ask for one grammar are answered in order."""
        compiling = self._compiled(grammar)
        if compiling.done() and compiling.result().spoiled:
            self._compiled.cache_clear()
        return (await self._compiled(grammar)).begin()

    def _compile(self, grammar: str) -> asyncio.Future[Compiled]:
        if not self._grammars:
            raise BadGrammar("this model cannot follow a grammar")
        return asyncio.get_running_loop().run_in_executor(None, self._grammars.compile, grammar)
