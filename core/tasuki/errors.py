"""The error that an operator sees."""


class StartupError(Exception):
    """Something that the operator can put right. It is shown as one line, with no traceback."""


def first_cause(error: BaseException) -> BaseException:
    """What a task group, or several within each other, failed for."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
