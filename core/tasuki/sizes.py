"""Sizes in bytes, as people write and read them."""

import re

UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def parse_size(text: str) -> int:
    """2GiB, 2G and 2 g are powers of 1024; 2GB is a power of 1000."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)(ib|i|b|)", text.strip().lower())
    if not found:
        raise ValueError(f"{text!r} is not a size, such as 512MiB or 2GiB")
    number, prefix, suffix = found.groups()
    power = " kmgt".index(prefix or " ")
    return int(float(number) * (1000 if suffix == "b" else 1024) ** power)


def format_size(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(UNITS) - 1)
    return f"{size / 1024**power:.1f}".removesuffix(".0") + f" {UNITS[power]}"
