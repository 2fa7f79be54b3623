"""Redis, reached as the services reach it."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from structlog.testing import capture_logs

from tasuki.directory import FAILURES, Directory
from tasuki.doctor.findings import Failure, Finding, Verdict, remedied
from tasuki.launcher.private_redis import PrivateRedis
from tasuki.settings import ClusterOptions, Registration
from tasuki.terminal import counted

START_TRIES, START_PAUSE_S = 100, 0.05
REACH_REMEDY = (
    "Check that Redis is running there, that --redis is like redis://:PASSWORD@HOST:6379 with its "
    "password, and that it may run scripts. Use rediss:// for TLS."
)


async def examine(cluster: ClusterOptions) -> list[Finding]:
    if cluster.redis:
        return await _given(cluster.redis, cluster.secret)
    if private := PrivateRedis.if_installed():
        return [await _own(private)]
    absent = "no redis-server is installed, so requests would be routed by load alone"
    remedy = "To route by cached prefixes too, install redis-server or give --redis."
    return [Finding("redis", Verdict.ABSENT, absent, remedy)]


async def _given(url: str, secret: str) -> list[Finding]:
    with capture_logs() as logs:
        where, workers = await _visit(url, secret)
    findings = [
        Finding("redis", Verdict.OK, f"{where} works, and lists {counted(workers, 'worker')}")
    ]
    if strangers := sum(entry["event"] == "registration ignored" for entry in logs):
        detail = f"it also lists {counted(strangers, 'worker')} with another cluster secret"
        remedy = "To join them, give the same --cluster-secret."
        findings.append(Finding("redis", Verdict.WARNING, detail, remedy))
    return findings


async def _own(private: PrivateRedis) -> Finding:
    async with _running(private.keep_running()):
        for _ in range(START_TRIES):
            try:
                await _visit(private.url, "")
            except Failure as failure:
                why = str(failure)
                await asyncio.sleep(START_PAUSE_S)
            else:
                return Finding("redis", Verdict.OK, "serve can start its own")
    raise Failure(
        f"redis-server is installed, but does not start: {why}",
        "Run redis-server by hand to see why, or give --redis.",
    )


async def _visit(url: str, secret: str) -> tuple[str, int]:
    """Where it is, and how many of our workers it lists."""
    with remedied("Percent-encode any punctuation in the password."):
        directory = Directory(url, secret)
    workers: list[Registration] = []
    untried = directory.problem
    try:
        async with _running(directory.watch(workers.extend)) as watching:
            while directory.problem == untried and not watching.done():  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        if directory.problem:
            raise Failure(f"{directory.where} cannot be used: {directory.problem}", REACH_REMEDY)
        # Removing a worker that never was changes nothing, but needs the right to write.
        await directory.withdraw(Registration(f"doctor-{secrets.token_hex(8)}", ""))
    except FAILURES as error:
        raise Failure(
            f"{directory.where} cannot be written: {error}",
            "Give the primary and not a replica, with a user that may write the keys tasuki:*.",
        ) from None
    finally:
        await directory.close()
    return directory.where, len(workers)


@asynccontextmanager
async def _running(work: Coroutine[Any, Any, Any]) -> AsyncIterator[asyncio.Task[Any]]:
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()
