"""The grammars that a worker has compiled."""

import asyncio
from collections.abc import Callable
from functools import partial

from cachetools import LRUCache

from tasuki.cells.nursery import CellDied, Nursery
from tasuki.guiding.masker import Masker
from tasuki.guiding.masks import Follower
from tasuki.guiding.matching import Matching
from tasuki.model.grammars import GRAMMARS_KEPT, BadGrammar
from tasuki.model.spellings import Spellings
from tasuki.model.text_files import TextFiles


class Guides:
    """Keys share no compiled grammar, since the answers that do share one wait for each other."""

    def __init__(self, files: TextFiles, vocabulary: int, on_mask: Callable[[], None]) -> None:
        """It is made at the start, since reading a vocabulary holds the GIL."""
        self._nursery = None
        if files.tokenizer:
            spellings = Spellings.read(files.tokenizer, vocabulary)
            if endings := spellings.endings(
                files.eos_tokens, files.special_tokens.get("eos_token")
            ):
                self._nursery = Nursery(partial(Matching, spellings, endings))
        self._on_mask = on_mask
        self._kept = LRUCache[tuple[str, str], asyncio.Task[Masker]](GRAMMARS_KEPT)

    async def make(self, grammar: str, tenant: str) -> Follower:
        """Those who ask for one grammar are answered in order."""
        task = self._kept.get((tenant, grammar))
        if not task or (task.done() and task.exception()):
            task = self._kept[tenant, grammar] = asyncio.create_task(self._compile(grammar))
        return Follower(await task)

    async def _compile(self, grammar: str) -> Masker:
        if not self._nursery:
            raise BadGrammar("this model cannot follow a grammar")
        masker = Masker(self._nursery, grammar, self._on_mask)
        try:
            await asyncio.wrap_future(masker.compile())
        except CellDied:
            raise BadGrammar from None
        return masker
