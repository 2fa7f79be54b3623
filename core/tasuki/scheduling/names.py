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
    content, size = struct.pack(f"<{len(tokens)}I", *tokens), 4 * page_size
    for end in range(size, len(content) + 1, size):
        parent = hashlib.sha256(b"page" + parent + content[end - size : end]).digest()
        yield parent


def _digest(**fields: bytes) -> bytes:
    """Tags and lengths keep the text of one field from passing for another's."""
    tagged = (b"%s:%d:%s" % (tag.encode(), len(value), value) for tag, value in fields.items())
    return hashlib.sha256(b"".join(tagged)).digest()
