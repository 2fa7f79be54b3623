"""The Dockerfile's steps, run with no engine: each image's /opt and /cache are under a folder."""

import json
import os
import re
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path
from string import Template

from tests.deploy.files import CHECKOUT, DEPLOY, run

NEEDING_ROOT = "useradd ", "apt-get "


def stages():
    """Each stage's instructions, the first of which names its parent."""
    found = {}
    for line in (DEPLOY / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        if line and not line.startswith("#"):
            instruction, rest = line.split(" ", 1)
            if instruction == "FROM":
                rest, name = rest.split(" AS ")
                steps = found[name] = []
            steps.append((instruction, rest))
    return found


def build_context(folder):
    """What .dockerignore lets through."""
    lines = (CHECKOUT / ".dockerignore").read_text().splitlines()
    everything, *allowed, caches = (line for line in lines if not line.startswith("#"))
    assert (everything, caches) == ("*", "**/__pycache__")
    for name in (line.removeprefix("!") for line in allowed):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        _copy(CHECKOUT / name, folder / name)
    return folder


def _copy(source, target):
    if source.is_dir():
        shutil.copytree(source, target, dirs_exist_ok=True, ignore=lambda *_: ["__pycache__"])
    else:
        shutil.copy(source, target)


class Image:
    def __init__(self, root, context):
        self.root, self._context, self._steps = root, context, []
        # Only this Python and the system's tools, so that nothing is found in the tests' own venv.
        python = Path(sys.base_prefix, "bin")
        self.environment = {"PATH": f"{python}:/usr/bin:/bin"}
        self.workdir, self.entrypoint = root, []

    @property
    def site(self):
        (site,) = self.root.glob("opt/tasuki/lib/python*/site-packages")
        return site

    def build(self, stage):
        for instruction, rest in stages()[stage][1:]:
            self._steps.append((instruction, rest))
            self._configure(instruction, self._here(rest))
            self._change_files(instruction, self._here(rest))
        return self

    def fork(self, root):
        """As a stage begins from its parent's layers."""
        shutil.copytree(self.root, root, symlinks=True)
        for script in (root / "opt/tasuki/bin").iterdir():
            if not script.is_symlink():  # its first line names the interpreter
                script.write_bytes(script.read_bytes().replace(bytes(self.root), bytes(root)))
        child = Image(root, self._context)
        for instruction, rest in self._steps:
            child._configure(instruction, child._here(rest))
        return child

    def borrow_torch(self):
        """For its size, and since PyTorch's own index may be out of reach."""
        for path in Path(sysconfig.get_path("purelib")).glob("*torch*"):
            (self.site / path.name).symlink_to(path)
        return self

    def shell(self, command):
        # The caller's variables say how to reach a package index. Bytecode would only take time.
        environment = os.environ | self.environment | {"PIP_COMPILE": "0"}
        environment.pop("PYTHONPATH", None)
        return run("sh", "-c", command, cwd=self.workdir, env=environment)

    def _here(self, text):
        return re.sub(r"(?<![\w/.])/(opt|cache)\b", rf"{self.root}/\1", text)

    def _configure(self, instruction, rest):
        match instruction:
            case "ENV":
                pairs = shlex.split(Template(rest).substitute(self.environment))
                self.environment |= dict(pair.split("=", 1) for pair in pairs)
            case "WORKDIR":
                self.workdir = Path(rest)
            case "ENTRYPOINT":
                self.entrypoint = json.loads(rest)
            case _:
                assert instruction in ("RUN", "COPY", "USER", "CMD")

    def _change_files(self, instruction, rest):
        self.workdir.mkdir(parents=True, exist_ok=True)
        if instruction == "RUN" and not rest.startswith(NEEDING_ROOT):
            self.shell(rest)
        elif instruction == "COPY":
            *sources, target = rest.split()
            for source in sources:
                _copy(self._context / source, self.workdir / target)
