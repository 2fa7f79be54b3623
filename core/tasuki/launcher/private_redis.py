"""A Redis of our own, which keeps nothing on disk and dies with us."""

import asyncio
import secrets
import shutil
import signal
from contextlib import suppress
from functools import partial
from typing import NoReturn

import structlog

from tasuki import addresses, host

log = structlog.get_logger()

RESTART_PAUSE_S = 1.0


class PrivateRedis:
    def __init__(self, program: str) -> None:
        self._program = program
        with addresses.bind("127.0.0.1", 0, "--redis") as probe:
            port = probe.getsockname()[1]
        password = secrets.token_hex(16)
        self.url = f"redis://:{password}@127.0.0.1:{port}"
        # Not arguments, which any user can read. It must not load a dump that lies about.
        self._config = (
            f'bind 127.0.0.1\nport {port}\nrequirepass {password}\nsave ""\n'
            f"dbfilename unused-{port}-{secrets.token_hex(4)}.rdb\n"
            "hz 2\n"  # it has next to no housekeeping, and an idle server should be idle
        )

    @staticmethod
    def if_installed() -> "PrivateRedis | None":
        program = shutil.which("redis-server")
        return PrivateRedis(program) if program else None

    async def keep_running(self) -> NoReturn:
        while True:
            process = await asyncio.create_subprocess_exec(
                *(self._program, "-"),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.DEVNULL,
                stderr=asyncio.subprocess.DEVNULL,
                process_group=0,
                preexec_fn=partial(host.end_with_parent, signal.SIGKILL),
            )
            try:
                await process.communicate(self._config.encode())
            finally:
                with suppress(ProcessLookupError):
                    process.kill()
                await process.wait()
            await asyncio.sleep(RESTART_PAUSE_S)
            log.warning("restarting", child="redis", status=process.returncode)
