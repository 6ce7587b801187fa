"""Chromium, and Jupyter servers on loopback, for the browser tests."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

from playwright.sync_api import expect, sync_playwright

from checkout import chromium

PATIENCE_S = 300
TOKEN = "test"
FROM_CHECKOUT = (sys.executable, "-m", "tilegrad")
BARS, AREAS, LINES, POINTS = (
    ".barlayer .point",
    ".scatterlayer .js-fill",
    ".scatterlayer .js-line",
    ".scatterlayer .point",
)
OPEN_TAB = ".widget-tab-contents > :not(.lm-mod-hidden)"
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
def jupyterlab(page, folder, program=FROM_CHECKOUT):
    """Yields a function that opens one of the lessons."""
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
        yield lambda notebook: page.goto(f"{address}/lab/tree/{notebook}?reset&token={TOKEN}")


def lab_command(page, command, arguments=None):
    page.evaluate(
        "([name, args]) => jupyterapp.commands.execute(name, args).then(() => {})", [command, arguments or {}]
    )


def wait_for_kernel(page):
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.connectionStatus === 'connected'"
    )


def throttle(page, slowdown):
    page.context.new_cdp_session(page).send("Emulation.setCPUThrottlingRate", {"rate": slowdown})


@contextmanager
def explorer_in_jupyterlab(page, folder, program=FROM_CHECKOUT, slowdown=1):
    with jupyterlab(page, folder, program) as open_notebook:
        open_notebook("explorer.ipynb")
        wait_for_kernel(page)
        throttle(page, slowdown)
        page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
        yield


@contextmanager
def explorer_in_voila(page, folder, program=FROM_CHECKOUT, slowdown=1):
    with served("explore", folder, "--Voila.ip=127.0.0.1", program=program) as address:
        throttle(page, slowdown)
        page.goto(address)
        yield


class Traffic:
    """What a page receives from its kernel, and which hosts it asks for anything."""

    def __init__(self, page):
        self.size_bytes, self.hosts = 0, set()
        page.on("websocket", lambda socket: socket.on("framereceived", self._count))
        page.on("request", lambda request: self.hosts.add(urlsplit(request.url).hostname))

    def _count(self, frame):
        self.size_bytes += len(frame)

    def take(self):
        size_bytes, self.size_bytes = self.size_bytes, 0
        return size_bytes


def open_tab(page, title):
    """One script finds the tab and presses it. A throttled page may move between two, and a locator takes seconds."""
    page.evaluate(
        """title => {
            const tab = [...document.querySelectorAll(".widget-tab .lm-TabBar-tab")]
                .find(tab => tab.textContent === title);
            tab.scrollIntoView({block: "nearest"});
            const box = tab.getBoundingClientRect();
            const place = {bubbles: true, clientX: box.x + box.width / 2, clientY: box.y + box.height / 2};
            for (const kind of ["pointerdown", "pointerup"]) tab.dispatchEvent(new PointerEvent(kind, place));
        }""",
        title,
    )
    return page.locator(OPEN_TAB)


def click_at(page, mark, share=0.5):
    """Plotly takes clicks on a layer above its marks, and only after a hover."""
    mark.scroll_into_view_if_needed()
    box = mark.bounding_box()
    x, y = box["x"] + box["width"] * share, box["y"] + box["height"] / 2
    page.mouse.move(x - 1, y)
    page.mouse.move(x, y)
    page.wait_for_timeout(300)
    page.mouse.click(x, y)


def bar_count(figure):
    return sum(len(trace.x) for trace in figure.data if trace.type == "bar")
