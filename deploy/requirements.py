"""Prints what an image installs, from pyproject.toml: requirements.py gateway|worker [EXTRA...]"""

import re
import sys
import tomllib
from pathlib import Path

LEFT_OUT = {"gateway": {"torch", "numba"}, "worker": set()}


def main(kind: str, *extras: str) -> None:
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    optional = [each for extra in extras for each in project["optional-dependencies"][extra]]
    for requirement in project["dependencies"] + optional:
        if re.split(r"[^\w.-]", requirement)[0] not in LEFT_OUT[kind]:
            print(requirement)


if __name__ == "__main__":
    main(*sys.argv[1:])
