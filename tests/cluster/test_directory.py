"""The directory, on a real Redis."""

import asyncio
import random
import signal

import pytest

from tasuki import directory
from tasuki.directory import Directory
from tasuki.errors import StartupError
from tasuki.settings import Registration
from tests.support.certificates import write_certificates
from tests.support.cluster import PASSWORD, Redis, free_port
from tests.support.engines import cancel, until

A, B = Registration("a", "127.0.0.1:1"), Registration("b", "127.0.0.1:2")
NAMES = [random.Random(n).randbytes(32) for n in range(5000)]


@pytest.fixture
def redis():
    yield (server := Redis().start())
    server.stop()


class Watched:
    def __init__(self, url, secret="secret"):
        self.directory, self.listed = Directory(url, secret), set()

    async def __aenter__(self):
        self._task = asyncio.create_task(self.directory.watch(self._note))
        await until(lambda: self.directory.problem != "not reached yet")
        return self

    async def __aexit__(self, *_):
        await cancel(self._task)
        await self.directory.close()

    def _note(self, workers):
        self.listed = set(workers)


def having(names):
    return dict.fromkeys(names, True)


async def test_a_lookup_is_one_round_trip_and_finds_each_workers_prefix(redis):
    counts = [0, 5000, 1, 1, 2, 0, 777, 777, 778, 776, 4999, 64]
    async with Watched(redis.url) as it:
        for number, count in enumerate(counts):
            await it.directory.publish(Registration(str(number), ""), having(NAMES[:count]), True)
        workers = list(map(str, range(len(counts))))
        assert await it.directory.lookup(workers, NAMES) == counts
        await cancel(it._task)
        redis.client.config_resetstat()
        assert await it.directory.lookup(workers, NAMES[:700]) == [min(n, 700) for n in counts]
        calls = {name: stats["calls"] for name, stats in redis.client.info("commandstats").items()}
    assert calls.pop("cmdstat_evalsha") == 1
    assert calls.keys() <= {
        "cmdstat_sismember",
        "cmdstat_config|resetstat",
    }  # the script's, and ours


async def test_it_holds_only_what_workers_hold_and_a_dead_workers_entries_go(redis, monkeypatch):
    monkeypatch.setattr(directory, "LEASE_MS", 600)
    async with Watched(redis.url) as it:
        await it.directory.publish(A, having(NAMES[:10]), True)
        await it.directory.publish(B, having(NAMES), True)
        await it.directory.publish(B, dict.fromkeys(NAMES[3:], False), False)
        assert redis.client.scard("tasuki:pages:b") == 3
        await until(lambda: it.listed == {A, B})
        while A in it.listed:
            assert await it.directory.publish(B, {}, False)
            await asyncio.sleep(0.05)
        await asyncio.sleep(0.01)
        assert await it.directory.lookup(["a", "b"], NAMES) == [0, 3]
        await until(lambda: not redis.client.keys())
        assert not await it.directory.publish(B, {}, False), (
            "it must learn that its pages have gone"
        )


async def test_a_registration_counts_only_if_it_was_signed_with_the_secret(redis):
    async with Watched(redis.url) as ours, Watched(redis.url, "another") as theirs:
        await theirs.directory.publish(A, {}, True)
        await ours.directory.publish(B, {}, True)
        genuine = ours.directory._signed(B)
        redis.client.zadd(
            directory.WORKERS, dict.fromkeys([b"\xff", genuine.replace(b":2", b":3")], 1e18)
        )
        await asyncio.sleep(2 * directory.POLL_S)
        assert (ours.listed, theirs.listed) == ({B}, {A})


async def test_a_url_that_asks_for_text_replies_works_all_the_same(redis):
    async with Watched(f"{redis.url}?decode_responses=True&encoding=utf-16") as it:
        await it.directory.publish(A, {}, True)
        await until(lambda: it.listed == {A})


@pytest.mark.parametrize("options", ["", "?socket_timeout=5"])
async def test_watching_stops_at_whatever_moment_it_is_cancelled(redis, options):
    for turns in range(80):
        it = Directory(redis.url + options, "secret")
        watching = asyncio.create_task(it.watch(list))
        for _ in range(turns):
            await asyncio.sleep(0)
        watching.cancel()
        await until(watching.done)
        await it.close()


async def test_a_frozen_redis_fails_what_is_published_and_is_reached_when_it_thaws(redis):
    async with Watched(redis.url) as it:
        redis.process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(directory.FAILURES, match="no answer within 2 s"):
                await it.directory.publish(A, {}, True)
            await until(lambda: it.directory.problem)
        finally:
            redis.process.send_signal(signal.SIGCONT)
        await it.directory.publish(B, {}, True)
        await until(lambda: it.listed == {B} and not it.directory.problem)


async def test_a_frozen_redis_gives_no_hint_and_is_not_asked_again_at_once(redis):
    async with Watched(redis.url) as it:
        await it.directory.publish(A, having(NAMES[:9]), True)
        redis.process.send_signal(signal.SIGSTOP)
        assert await it.directory.lookup(["a"], NAMES) == [0]
        redis.process.send_signal(signal.SIGCONT)
        assert await it.directory.lookup(["a"], NAMES) == [0]
        await asyncio.sleep(directory.LOOKUP_PAUSE_S)
        assert await it.directory.lookup(["a"], NAMES) == [9]


async def test_rediss_checks_the_certificate_and_the_password(tmp_path):
    (certificate, key, authority), port = write_certificates(tmp_path), free_port()
    files = "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"
    server = Redis("--tls-port", port, *files).start()
    try:
        for password, trust, problem in (
            (PASSWORD, f"?ssl_ca_certs={authority}", None),
            ("wrong", f"?ssl_ca_certs={authority}", "password"),
            (PASSWORD, "", "certificate verify failed"),
        ):
            async with Watched(f"rediss://:{password}@127.0.0.1:{port}{trust}") as it:
                assert problem in it.directory.problem if problem else not it.directory.problem
    finally:
        server.stop()


@pytest.mark.parametrize(
    "url",
    [
        "localhost:6379",
        "http://host",
        "redis://host?ssl_ca_certs=x",
        "redis://:hush@host:port",
        "rediss://host?ssl_cert_reqs=maybe",
        "redis://host?retry=3",
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(StartupError, match="--redis must be like") as caught:
        Directory(url, "")
    assert "hush" not in str(caught.value)
