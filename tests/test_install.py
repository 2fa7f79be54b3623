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
    pip("--python", home / "bin/python", "install", "--no-deps", package)
    # The dependencies are borrowed, to save time. That does not bring the checkout onto the path.
    (site,) = home.glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    where = [home / "bin/python", "-c", "import tasuki; print(tasuki.__file__)"]
    assert subprocess.check_output(where, text=True, cwd=tmp_path).startswith(str(site))
    with Server(scripted_folder, program=[home / "bin/tasuki"], cwd=tmp_path) as server:
        assert server.text("W") == "XYZ"
