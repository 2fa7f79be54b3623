"""A probe's process. Its standard input is a socket, with a line of JSON for each message."""

import asyncio
import importlib
import inspect
import socket
from contextlib import AbstractAsyncContextManager, AsyncExitStack

import msgspec

from tasuki.child import encode_line
from tasuki.doctor.findings import Failure
from tasuki.doctor.messages import Answer, Question, Refusal
from tasuki.doctor.probe import REPORT_IT
from tasuki.errors import first_cause
from tasuki.logs import configure_logs


async def answer_questions() -> None:
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=0), limit=1 << 24)
    async with AsyncExitStack() as held:
        async for line in reader:
            writer.write(encode_line(await _reply(msgspec.json.decode(line, type=Question), held)))


async def _reply(question: Question, held: AsyncExitStack) -> Answer | Refusal:
    try:
        return Answer(msgspec.Raw(msgspec.json.encode(await _run(question, held))))
    except Failure as failure:
        return Refusal(str(failure), failure.remedy)
    except ImportError as error:
        remedy = "Install tasuki with all that its workers need."
        return Refusal(f"a package cannot be loaded: {error}", remedy, crashed=True)
    except Exception as error:
        cause = first_cause(error)
        return Refusal(f"{type(cause).__name__}: {cause}"[:500], REPORT_IT, crashed=True)


async def _run(question: Question, held: AsyncExitStack) -> object:
    """A check that is a context manager stays open until the next question."""
    await held.aclose()
    module, name = question.check.split(".")
    check = getattr(importlib.import_module(f"tasuki.doctor.checks.{module}"), name)
    (parameter,) = inspect.signature(check).parameters.values()
    result = check(msgspec.json.decode(question.subject, type=parameter.annotation))
    if isinstance(result, AbstractAsyncContextManager):
        return await held.enter_async_context(result)
    return await result if inspect.isawaitable(result) else result


if __name__ == "__main__":
    configure_logs()
    asyncio.run(answer_questions())
