"""Showing text that came from elsewhere."""

from rich.console import Console


def plain_console() -> Console:
    """It reads no markup in what it prints."""
    return Console(highlight=False, markup=False, emoji=False)


def printable(text: str) -> str:
    """On one line, with whatever a terminal would obey spelled out instead."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in " ".join(text.split()))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
