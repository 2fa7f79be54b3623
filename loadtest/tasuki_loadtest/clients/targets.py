"""A server to measure, from the URL that the user typed."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace

from tasuki.addresses import split_url
from tasuki.errors import StartupError
from tasuki_loadtest.clients.generation import GenerationClient
from tasuki_loadtest.clients.interface import Client, Failure
from tasuki_loadtest.clients.openai import OpenAiClient
from tasuki_loadtest.options import Api, Asking

GREETING_S = 10.0


@dataclass(frozen=True)
class Target:
    name: str
    model: str
    client: Client
    timeout_s: float


@asynccontextmanager
async def connect(given: str, asking: Asking) -> AsyncIterator[Target]:
    """`given` is a URL, perhaps after `NAME=`."""
    name, url = re.split("=(?=[^=]*$)", given) if re.match("[^/]+=", given) else ("", given)
    url = url if "://" in url else f"http://{url}"
    client = _client(url, asking)
    name = name or re.sub("^http://|/v1.*|/$", "", url)
    async with aclosing(client):
        try:
            async with asyncio.timeout(GREETING_S):
                model = await client.find_model()
        except (Failure, TimeoutError) as error:
            raise StartupError(f"{url} cannot be measured: {str(error) or 'no answer'}") from None
        yield Target(name, model, client, asking.timeout_s)


def _client(url: str, asking: Asking) -> Client:
    if not (parts := split_url(url, "http", "https", "grpc", "grpcs")):
        raise StartupError("a server's URL must be like http://HOST:PORT or grpc://HOST:PORT")
    if parts.scheme.startswith("grpc"):
        return GenerationClient(parts.netloc, parts.scheme == "grpcs", asking)
    path = parts.path.rstrip("/")
    if path.endswith("/chat/completions"):
        asking = replace(asking, api=Api.CHAT)
    path = re.sub("(/chat)?/completions$", "", path) or "/v1"
    return OpenAiClient(f"{parts.scheme}://{parts.netloc}{path}", asking)
