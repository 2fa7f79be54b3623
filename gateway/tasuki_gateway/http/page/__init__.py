"""The page at `/`. Its files hold no data, so they need no key."""

from functools import partial
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

FOLDER = Path(__file__).with_name("static")
# Not from `mimetypes`, whose answers depend on the host.
MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, the browser refuses to let a script turn any text into markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
HEADERS = {
    "content-security-policy": "; ".join(POLICY),
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
    "referrer-policy": "no-referrer",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-cache",  # so that an upgrade cannot mix old modules with new
}


def page_routes() -> list[Route]:
    """One for each file, so that no part of a request ever names a path on disk."""
    return [
        Route(
            "/" if file.name == "index.html" else f"/page/{file.name}",
            partial(_send, file.read_bytes(), MEDIA_TYPES[file.suffix]),
        )
        for file in sorted(FOLDER.iterdir())
        if file.suffix in MEDIA_TYPES
    ]


async def _send(content: bytes, media_type: str, request: Request) -> Response:
    return Response(content, headers=HEADERS, media_type=media_type)
