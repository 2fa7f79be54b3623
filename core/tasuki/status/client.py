"""Asking a gateway for its status."""

import asyncio
import os
import ssl
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import aiohttp
import msgspec

from tasuki.addresses import split_url
from tasuki.errors import StartupError
from tasuki.status.snapshot import Snapshot
from tasuki.terminal import printable

DEADLINE_S = 5.0  # a gateway gives up on a silent worker well before this
LARGEST_BODY = 64 << 20  # links grow as the square of the workers: this is room for 500


class NoStatus(StartupError):
    """Says why."""


@dataclass(frozen=True)
class Reading:
    snapshot: Snapshot
    whole: Any  # with the fields that are not shown


@dataclass(frozen=True)
class Gateway:
    url: str
    key: str | None = field(repr=False)

    @staticmethod
    def at(given: str, key: str | None) -> "Gateway":
        """The URL that an OpenAI client is given will do too."""
        parts = split_url(given if "://" in given else f"http://{given}", "http", "https")
        if not parts:
            raise StartupError("the gateway's URL must be like http://HOST:PORT")
        path = parts.path.rstrip("/").removesuffix("/status").removesuffix("/v1")
        return Gateway(f"{parts.scheme}://{parts.netloc}{path}", key)

    async def read(self) -> Reading:
        try:
            async with asyncio.timeout(DEADLINE_S):
                whole = msgspec.json.decode(await self._get())
            return Reading(msgspec.convert(whole, Snapshot), whole)
        except TimeoutError:
            why = f"did not answer within {DEADLINE_S:g} s"
        except aiohttp.ClientConnectorError as error:
            why = f"cannot be reached: {_describe(error.os_error)}"
        except aiohttp.InvalidURL:
            why = "is not a valid URL"
        except aiohttp.ClientError:
            why = "gave no whole HTTP answer: check the port, and whether it needs https://"
        except msgspec.ValidationError as error:
            why = f"is not a tasuki gateway of this version: {error}"
        except (ValueError, RecursionError):
            why = "is not a tasuki gateway: its /status is not JSON"
        raise self._no_status(why)

    async def _get(self) -> bytearray:
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        url, body = f"{self.url}/status", bytearray()
        async with aiohttp.request("GET", url, headers=headers, allow_redirects=False) as response:
            if response.status == HTTPStatus.UNAUTHORIZED:
                what = "refused the API key" if self.key else "needs an API key"
                raise self._no_status(f"{what}: set TASUKI_API_KEY to one of its keys")
            if response.status != HTTPStatus.OK:
                raise self._no_status(
                    f"is not a working tasuki gateway: its /status gave HTTP {response.status}"
                )
            async for piece in response.content.iter_any():
                body += piece
                if len(body) > LARGEST_BODY:
                    raise self._no_status("is not a tasuki gateway: its /status does not end")
        return body

    def _no_status(self, why: str) -> NoStatus:
        return NoStatus(printable(f"{self.url} {why}"))


def _describe(error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"{error.verify_message}. SSL_CERT_FILE names a private authority"
    if isinstance(error, ssl.SSLError):
        return "TLS failed, so it may need http://"
    if error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return error.strerror or str(error) or type(error).__name__
