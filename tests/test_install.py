"""tasuki works when it is installed away from its checkout."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.server import Server

CHECKOUT = Path(__file__).parents[1]


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments)], check=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_serves(scripted_folder, tmp_path, source):
    package = f"git+{CHECKOUT.as_uri()}"
    if source == "wheel":
        pip("wheel", "--no-deps", "--wheel-dir", tmp_path, CHECKOUT)
        (package,) = tmp_path.glob("*.whl")
    home = tmp_path / "venv"
    venv.create(home)
    # Torch is borrowed, for its size. All else is resolved afresh from our ranges, as a user's is.
    (site,) = home.glob("lib/python*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).glob("*torch*"):
        (site / path.name).symlink_to(path)
    pip("--python", home / "bin/python", "install", "--no-compile", package)
    with Server(scripted_folder, program=[home / "bin/tasuki"], cwd=tmp_path) as server:
        assert server.text("W") == "XYZ"
