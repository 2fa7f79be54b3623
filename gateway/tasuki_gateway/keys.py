"""API keys, and the tenant that each one stands for."""

import hmac
from collections.abc import Mapping, Sequence

from tasuki_gateway.errors import Unauthenticated


class Keys:
    def __init__(self, keys: Sequence[str], secret: str) -> None:
        self._secret = secret.encode()
        self._digests = list(map(self._digest, keys))

    def tenant(self, headers: Mapping[str, str]) -> str:
        """The same on every gateway of a cluster, and it tells nothing of the key."""
        if not self._digests:
            return ""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        key = bearer.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
        # Digests are of one length, and all are compared, so the time taken reveals nothing.
        given = self._digest(key)
        if not sum(hmac.compare_digest(given, known) for known in self._digests):
            raise Unauthenticated("the API key is missing or wrong: send Authorization: Bearer KEY")
        return given[:16]

    def _digest(self, key: str) -> str:
        return hmac.new(self._secret, b"key " + key.encode(), "sha256").hexdigest()
