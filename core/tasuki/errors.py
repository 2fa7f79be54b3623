"""The error that an operator sees."""


class StartupError(Exception):
    """Something that the operator can put right. It is shown as one line, with no traceback."""
