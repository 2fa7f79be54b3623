"""A process that runs checks, and is replaced whenever one hangs or crashes."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import msgspec

from tasuki import host
from tasuki.child import encode_line
from tasuki.doctor.findings import Failure
from tasuki.doctor.messages import Answer, Question, Refusal

REPORT_IT = "Report it, with the output of `tasuki doctor --json`."
EXIT_WAIT_S = 2.0  # a process that is stuck inside a driver cannot be killed


@dataclass(frozen=True)
class _Child:
    process: subprocess.Popen[bytes]
    channel: socket.socket
    replies: IO[bytes]
    output: IO[bytes]


class Probe:
    """Importing torch takes seconds, so one process runs check after check while all goes well."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._child: _Child | None = None
        self._resources = ExitStack()

    def ask(self, check: str, subject: object, answer: Any) -> Any:
        """`answer` is the type that `check` returns. Raises Failure."""
        child = self._child = self._child or self._start()
        try:
            question = Question(check, msgspec.Raw(msgspec.json.encode(subject)))
            child.channel.sendall(encode_line(question))
            line = child.replies.readline()
        except TimeoutError:
            self.close()
            raise Failure(
                f"it did not finish within {self._timeout_s:g} s",
                "Raise --check-timeout if the machine is only slow. Otherwise what this check "
                "uses is stuck: the network, a disk or the GPU's driver.",
            ) from None
        except ConnectionError:
            line = b""
        if not line.endswith(b"\n"):
            why = _last_words(child)
            self.close()
            raise Failure(why, f"Check that memory is not short. If it is not: {REPORT_IT}")
        reply = msgspec.json.decode(line, type=Answer | Refusal)
        if isinstance(reply, Answer):
            return msgspec.json.decode(reply.content, type=answer)
        if reply.crashed:  # CUDA, for one, fails every call after some errors
            self.close()
        raise Failure(reply.detail, reply.remedy)

    def close(self) -> None:
        self._child = None
        self._resources.close()

    def _start(self) -> _Child:
        keep = self._resources.enter_context
        ours, theirs = map(keep, socket.socketpair())
        output = keep(tempfile.TemporaryFile())  # noqa: SIM115
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tasuki.doctor"],
                stdin=theirs.fileno(),
                stdout=output,
                stderr=output,
                process_group=0,
                preexec_fn=partial(host.end_with_parent, signal.SIGKILL),
            )
        self._resources.callback(_kill, process)
        ours.settimeout(self._timeout_s)
        return _Child(process, ours, keep(ours.makefile("rb")), output)


def _last_words(child: _Child) -> str:
    with suppress(subprocess.TimeoutExpired):
        child.process.wait(EXIT_WAIT_S)
    code = child.process.returncode or 0
    child.output.seek(0)
    lines = child.output.read().decode(errors="replace").strip().splitlines()
    how = signal.strsignal(-code) if code < 0 else f"status {code}"
    return f"its process ended ({how})" + (f", after saying: {lines[-1][:300]}" if lines else "")


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGKILL)
        process.wait(EXIT_WAIT_S)
