"""Compiles grammars away from the engine's thread and from the event loop."""

import asyncio
from collections import defaultdict
from functools import partial
from weakref import WeakSet

from cachetools import LRUCache

from tasuki.lane import Lane
from tasuki.model.grammars import BadGrammar, Compiled, Grammars, Matcher
from tasuki.model.spellings import Spellings
from tasuki.model.text_files import TextFiles

KEPT = 32  # an app sends the same few again and again
MOST_LEFT_BEHIND = 16  # of one key. Each has a thread and its memory until it ends


class NoRoomForGrammar(Exception):
    pass


class Guides:
    """Keys share no compiled grammar, since the answers that do share one fail together."""

    def __init__(self, files: TextFiles, vocabulary: int) -> None:
        """It is made at the start, since reading a vocabulary holds the GIL."""
        self._grammars = None
        if files.tokenizer:
            spellings = Spellings.read(files.tokenizer, vocabulary)
            if endings := spellings.endings(
                files.eos_tokens, files.special_tokens.get("eos_token")
            ):
                self._grammars = Grammars(spellings, endings)
        self._lane = Lane(threads_for_a_key=2)
        self._kept = LRUCache[tuple[str, str], asyncio.Task[Compiled]](KEPT)
        self._living = defaultdict[str, WeakSet[Compiled]](WeakSet)

    async def make(self, grammar: str, tenant: str) -> Matcher:
        """Those who ask for one grammar are answered in order."""
        task = self._kept.get((tenant, grammar))
        if not task or (task.done() and (task.exception() or task.result().spoiled)):
            task = self._kept[tenant, grammar] = asyncio.create_task(self._compile(grammar, tenant))
        return (await task).begin()

    async def _compile(self, grammar: str, tenant: str) -> Compiled:
        if not self._grammars:
            raise BadGrammar("this model cannot follow a grammar")
        if sum(each.left_behind for each in self._living[tenant]) >= MOST_LEFT_BEHIND:
            raise NoRoomForGrammar
        compiled = await self._lane.run(tenant, partial(self._grammars.compile, grammar))
        self._living[tenant].add(compiled)
        return compiled
