"""The only code that talks to Redis: which workers there are, and which pages each one has.

Everything in it is a hint, and can be rebuilt by the workers at any time.

    tasuki:workers     a sorted set of signed registrations, scored by when each lease ends
    tasuki:pages:ID    the names of one worker's pages, which expire with its lease
"""

import asyncio
import hmac
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn
from urllib.parse import urlsplit

import msgspec
import structlog
from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from tasuki.errors import StartupError
from tasuki.settings import Registration

log = structlog.get_logger()

FAILURES = (RedisError, OSError)
WORKERS, PAGES = "tasuki:workers", "tasuki:pages:"
LEASE_MS = 5_000
RENEW_S, POLL_S = 1.0, 0.5
DEADLINE_S = 2.0
LOOKUP_DEADLINE_S = 0.05  # a first token is waiting
LOOKUP_PAUSE_S = 0.25  # after one has failed, so that a frozen Redis delays few requests
NAME_BYTES = 8  # a collision could only misdirect a request: workers compare whole names
NAMES_IN_A_CALL = 2_000  # Redis serves nobody else meanwhile

# Redis's clock, so that the hosts' clocks need not agree.
_NOW = "local time = redis.call('TIME'); local now = time[1] * 1000 + math.floor(time[2] / 1000)\n"

# Returns 0 if the lease had lapsed, and with it perhaps the pages.
_RENEW = (
    _NOW
    + """
local registration, lease, lost = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
local added = redis.call('ZADD', KEYS[1], now + lease, registration)
if lost > 0 then redis.call('SREM', KEYS[2], unpack(ARGV, 4, 3 + lost)) end
if #ARGV > 3 + lost then redis.call('SADD', KEYS[2], unpack(ARGV, 4 + lost)) end
redis.call('PEXPIRE', KEYS[1], lease)
redis.call('PEXPIRE', KEYS[2], lease)
return 1 - added
"""
)
_LIST = _NOW + "return redis.call('ZRANGEBYSCORE', KEYS[1], now, '+inf')"

# A worker that has a page nearly always has those before it, so each is a bisection. It first
# tries the answer of the worker before, since many often have the same system prompt.
_LOOKUP = """
local names, size = ARGV[1], tonumber(ARGV[2])
local counts, guess = {}, 0
for index, key in ipairs(KEYS) do
    local low, high, tried = 0, #names / size, 0
    while low < high do
        local page = tried < 2 and guess + tried or math.ceil((low + high) / 2)
        tried = tried + 1
        if page > low and page <= high then
            local name = string.sub(names, (page - 1) * size + 1, page * size)
            if redis.call('SISMEMBER', key, name) == 1 then low = page else high = page - 1 end
        end
    end
    counts[index], guess = low, low
end
return counts
"""


class Directory:
    def __init__(self, url: str, secret: str) -> None:
        self._secret = secret.encode()
        try:
            parts = urlsplit(url)
            if "@" in parts.path + parts.fragment and parts.scheme != "unix":
                raise ValueError("the password has punctuation that is not percent-encoded")
            self.where = parts.netloc.rpartition("@")[2] or parts.path  # never the password
            # No retries: a worker must see each failure, to know that it has to publish afresh.
            pool = BlockingConnectionPool.from_url(
                url, max_connections=8, retry=Retry(NoBackoff(), 0)
            )
            # The URL's options win over arguments, and ours are bytes whatever it says.
            pool.connection_kwargs.update(decode_responses=False, encoding="utf-8")
            # With a timeout of its own, redis-py can lose a cancellation on Python 3.11.
            pool.connection_kwargs.update(socket_timeout=None)
            pool.connection_class(**pool.connection_kwargs)  # checks the options, and no more
        except Exception:  # each option has its own way to fail, and some quote the URL
            raise StartupError(
                "--redis must be like redis://:PASSWORD@HOST:6379, or rediss:// with ssl options. "
                "Percent-encode any punctuation in the password"
            ) from None
        self._password = pool.connection_kwargs.get("password")
        self._redis = Redis.from_pool(pool)
        self._renew, self._list, self._lookup = map(
            self._redis.register_script, (_RENEW, _LIST, _LOOKUP)
        )
        self._no_lookups_until = 0.0
        self.problem: str | None = "not reached yet"

    async def publish(
        self, worker: Registration, changes: Mapping[bytes, bool], from_scratch: bool
    ) -> bool:
        """Renews its lease, and adds or removes pages. False if all must be published afresh."""
        keys, listed = [WORKERS, PAGES + worker.id], list(changes.items())
        if from_scratch:
            await _in_time(self._redis.unlink(keys[1]))
        intact = True
        for start in range(0, len(listed) or 1, NAMES_IN_A_CALL):
            part = listed[start : start + NAMES_IN_A_CALL]
            lost = [name[:NAME_BYTES] for name, present in part if not present]
            gained = [name[:NAME_BYTES] for name, present in part if present]
            held = await _in_time(
                self._renew(keys, [self._signed(worker), LEASE_MS, len(lost), *lost, *gained])
            )
            intact &= bool(held) or (from_scratch and not start)
        return intact

    async def withdraw(self, worker: Registration) -> None:
        await _in_time(self._redis.zrem(WORKERS, self._signed(worker)))
        await _in_time(self._redis.unlink(PAGES + worker.id))

    async def watch(self, on_change: Callable[[Iterable[Registration]], None]) -> NoReturn:
        """While Redis is down, the last list stands."""
        known: dict[bytes, Registration | None] = {}
        while True:
            try:
                entries = await _in_time(self._list([WORKERS]))
            except FAILURES as error:
                self._note(self._explain(error))
            else:
                self._note(None)
                if known.keys() != set(entries):
                    known = {x: known[x] if x in known else self._verified(x) for x in entries}
                    on_change(filter(None, known.values()))
            await asyncio.sleep(POLL_S)

    async def lookup(self, workers: Sequence[str], names: Iterable[bytes]) -> list[int]:
        """How many of these pages, from the first, each worker has. With no answer, 0."""
        if not self.problem and time.monotonic() >= self._no_lookups_until:
            wanted = b"".join([name[:NAME_BYTES] for name in names])
            try:
                asking = self._lookup([PAGES + x for x in workers], [wanted, NAME_BYTES])
                return list(await _in_time(asking, LOOKUP_DEADLINE_S))
            except FAILURES as error:
                log.warning("lookup failed", why=self._explain(error))
                self._no_lookups_until = time.monotonic() + LOOKUP_PAUSE_S
        return [0] * len(workers)

    async def close(self) -> None:
        await self._redis.aclose()

    def _signed(self, worker: Registration) -> bytes:
        content = msgspec.json.encode(worker)
        return self._signature(content) + b" " + content

    def _signature(self, content: bytes) -> bytes:
        return hmac.new(self._secret, b"registration " + content, "sha256").hexdigest().encode()

    def _verified(self, entry: bytes) -> Registration | None:
        signature, _, content = entry.partition(b" ")
        if hmac.compare_digest(signature, self._signature(content)):
            return msgspec.json.decode(content, type=Registration)
        log.warning("registration ignored", why="it was not signed with this cluster secret")
        return None

    def _explain(self, error: Exception) -> str:
        """A Redis that does not know a command quotes its arguments."""
        reason = (str(error) or type(error).__name__).partition(", with args")[0]
        return reason.replace(self._password, "***") if self._password else reason

    def _note(self, problem: str | None) -> None:
        if problem and problem != self.problem:
            log.warning("redis unreachable", redis=self.where, why=problem)
        elif self.problem and not problem:
            log.info("redis reached", redis=self.where)
        self.problem = problem


async def _in_time(command: Awaitable[Any], seconds: float = DEADLINE_S) -> Any:
    try:
        async with asyncio.timeout(seconds):
            return await command
    except TimeoutError:
        raise TimeoutError(f"Timeout: no answer within {seconds:g} s") from None
