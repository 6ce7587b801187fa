"""Chromium, and Jupyter servers on loopback, for the browser tests."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from support import chromium

PATIENCE_S = 120
TOKEN = "test"
FROM_CHECKOUT = (sys.executable, "-m", "tilegrad")
BARS = ".barlayer .point"
expect.set_options(timeout=PATIENCE_S * 1000)


@contextmanager
def browser_page():
    executable = chromium()
    with sync_playwright() as playwright:
        # Tall, because JupyterLab draws only the cells in view.
        page = playwright.chromium.launch(executable_path=executable).new_page(viewport={"width": 1400, "height": 2200})
        page.set_default_timeout(PATIENCE_S * 1000)
        yield page


@contextmanager
def served(command, folder, *options, program=FROM_CHECKOUT):
    """`tilegrad lab` or `tilegrad explore` with settings of its own. Yields its address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    homes = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | {name: str(folder / name) for name in homes}
    log = folder / "server.log"
    with log.open("w") as output:
        arguments = [*program, command, "--no-browser", f"--port={port}", *options]
        server = subprocess.Popen(arguments, cwd=folder, env=environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + PATIENCE_S
        while "is running at" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait(PATIENCE_S)


@contextmanager
def explorer_in_jupyterlab(page, folder, program=FROM_CHECKOUT):
    options = [
        "--allow-root",
        "--ip=127.0.0.1",
        f"--IdentityProvider.token={TOKEN}",
        "--LabApp.expose_app_in_browser=True",
    ]
    offline = [
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with served("lab", folder, *options, *offline, program=program) as address:
        page.goto(f"{address}/lab/tree/explorer.ipynb?token={TOKEN}")
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.connectionStatus === 'connected'"
        )
        page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
        yield


@contextmanager
def explorer_in_voila(page, folder, program=FROM_CHECKOUT):
    with served("explore", folder, "--Voila.ip=127.0.0.1", program=program) as address:
        page.goto(address)
        yield
