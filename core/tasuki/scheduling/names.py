"""The names of full KV pages. Two pages have one name only if they hold the same values."""

import hashlib
import struct
from collections.abc import Iterator, Sequence


def cache_identity(weights: bytes, page_format: str) -> bytes:
    """Workers may exchange pages only if this is the same for both."""
    return _digest(weights=weights, page_format=page_format.encode())


def root_name(cache: bytes, tenant: str) -> bytes:
    """The parent of a sequence's first page."""
    return _digest(cache=cache, tenant=tenant.encode())


def page_names(parent: bytes, tokens: Sequence[int], page_size: int) -> Iterator[bytes]:
    """A name for each full page of `tokens`, each of which depends on all before it."""
    page = struct.Struct(f"<4s32s{page_size}I")
    for start in range(0, len(tokens) - page_size + 1, page_size):
        content = page.pack(b"page", parent, *tokens[start : start + page_size])
        parent = hashlib.sha256(content).digest()
        yield parent


def _digest(**fields: bytes) -> bytes:
    """Tags and lengths keep the text of one field from passing for another's."""
    tagged = (b"%s:%d:%s" % (tag.encode(), len(value), value) for tag, value in fields.items())
    return hashlib.sha256(b"".join(tagged)).digest()
