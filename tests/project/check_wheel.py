"""The wheel, as a stranger gets it. `make test-wheel` runs this file; `make test` does not, since it downloads."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from playwright.sync_api import expect

import tilegrad as tg
from checkout import ROOT
from servers import BARS, browser_page, explorer_in_jupyterlab, explorer_in_voila

UV = (sys.executable, "-m", "uv", "--quiet")
DATA = ("hardware", "workloads", "notebooks")
STRAYS = ("notebooks/.ipynb_checkpoints/01_quickstart-checkpoint.ipynb", "notebooks/Untitled.ipynb", "hardware/a.yaml~")


def run(*command, folder=None):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by way of the sdist, from a copy of the checkout that has been worked in."""
    source = tmp_path_factory.mktemp("source")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    for name in ("toolkit", *DATA):
        shutil.copytree(ROOT / name, source / name)
    for name in STRAYS:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).touch()
    run(*UV, "build", "--python", sys.executable, folder=source)
    return next((source / "dist").glob("*.whl"))


@pytest.fixture(scope="module")
def programs(wheel, tmp_path_factory):
    """The `bin` folder of a new environment that has the wheel and no extras."""
    environment = tmp_path_factory.mktemp("environment")
    run(*UV, "venv", "--python", sys.executable, environment)
    run(*UV, "pip", "install", "--python", environment, wheel, folder=environment)
    return environment / "bin"


def test_the_wheel_holds_the_code_the_data_and_the_licence_and_nothing_else(wheel):
    tracked = run("git", "ls-files", *DATA, folder=ROOT).splitlines()
    sources = (path for path in (ROOT / "toolkit").rglob("*") if path.suffix in (".py", ".pyi", ".js", ".css"))
    code = [path.relative_to(ROOT / "toolkit").as_posix() for path in sources]
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    about = {name for name in names if ".dist-info/" in name}
    assert names - about == {*code, "tilegrad/py.typed", *(f"tilegrad/data/{name}" for name in tracked)}
    assert "LICENSE" in {Path(name).name for name in about}


def test_the_command_analyses_resnet18(programs, tmp_path):
    said = run(programs / "tilegrad", "analyze", "resnet18", "--hardware", "a100", "--json", folder=tmp_path)
    assert json.loads(said)["parameters"] == 11_689_512  # torchvision's count


@pytest.mark.parametrize("front_end", [explorer_in_jupyterlab, explorer_in_voila])
def test_the_explorer_draws(programs, tmp_path, front_end):
    result = tg.analyze("mlp", "edge_npu")
    with browser_page() as page, front_end(page, tmp_path, [programs / "tilegrad"]):
        expect(page.locator(BARS)).to_have_count(len(result.tasks) + len(result.transfers))
    assert str(ROOT) not in (tmp_path / "server.log").read_text()
