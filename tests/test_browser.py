"""The widgets in a real JupyterLab, on loopback, in headless Chromium.

Set MLTRAIN_SCREENSHOTS to a folder to get a picture of each.
"""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import nbformat
import pytest

sync_api = pytest.importorskip("playwright.sync_api", reason="needs pip install playwright")
expect = sync_api.expect
CHROMIUM = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium, which is not on the PATH")

OFFLINE = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
OFFLINE += ["--disable-component-update", "--disable-sync"]
OFFLINE += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
CELLS = {
    "setup": """
from mltrain.all import *
events = simulate_shoppers(150)
odd = {"pasta": "<script>window.hacked=1</script>", "basil": "$x$", "milk": "_a"}
events["token"] = events["token"].astype(str).replace(odd)
dls = SequenceDataLoaders.from_events(events, "customer_id", "token", "time", "amount", bs=8)
learn = masked_learner(dls, seed=0, precision="fp32")
print("ready")""",
    "masks": "mask_explorer(learn, 4)",
    "table": "learn.score(list(odd.values()))",
    "blanks": "blank_explorer(learn)",
    "rates": "rate_picker(learn, num_it=20)",
    "blocking": 'learn.fit(10_000, cbs=Dashboard())\nprint("went on after", len(learn.history))',
    "background": """
import mltrain.widgets.dashboard
mltrain.widgets.dashboard.hear_clicks = lambda *args: None
run = in_background(learn.fit, 10_000)""",
    "after": 'run.wait()\nprint("kept", learn.validate()[0] == learn.history.valid_loss.iloc[-1])',
}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """The folder and the address of a JupyterLab that asks nothing of the internet."""
    folder, token = tmp_path_factory.mktemp("lab"), secrets.token_hex()
    cells = [nbformat.v4.new_code_cell(code.strip()) for code in CELLS.values()]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), folder / "a.ipynb")
    places = ["CONFIG_DIR", "DATA_DIR", "RUNTIME_DIR"]
    env = os.environ | {f"JUPYTER_{name}": str(folder / name) for name in places}
    env |= {"IPYTHONDIR": str(folder / "ipython"), "JUPYTER_TOKEN": token, "OMP_NUM_THREADS": "1"}
    env |= {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}",
        "MLTRAIN_STATIC": "0",
    }
    options = ["--ip=127.0.0.1", "--no-browser", "--allow-root", "--expose-app-in-browser"]
    options += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with (folder / "log").open("w") as log:
        command = [sys.executable, "-m", "jupyterlab", *options]
        server = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
    try:
        for _ in range(600):
            if found := re.search(r"http://127\.0\.0\.1:\d+", (folder / "log").read_text()):
                break
            time.sleep(0.2)
        assert found, (folder / "log").read_text()
        yield folder, f"{found[0]}/lab/tree/a.ipynb?reset&token={token}"
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):  # It can hang after it has ended its kernel.
            server.wait(30)
        server.kill()


class Notebook:
    def __init__(self, page):
        self.page = page

    def command(self, name, **arguments):
        self.page.evaluate(
            "([n, a]) => {window.jupyterapp.commands.execute(n, a)}", [name, arguments]
        )

    def run(self, name):
        """Run a cell, and give its output."""
        number = list(CELLS).index(name)
        self.page.evaluate(
            "n => {jupyterapp.shell.currentWidget.content.activeCellIndex = n}", number
        )
        self.command("notebook:run-cell")
        return self.page.locator(".jp-CodeCell").nth(number).locator(".jp-OutputArea")

    def photograph(self, output, name):
        if folder := os.environ.get("MLTRAIN_SCREENSHOTS"):
            output.screenshot(path=Path(folder) / f"{name}.png")


def opened(lab, browser, theme):
    folder, address = lab
    settings = {
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
        "apputils-extension/themes": {"theme": f"JupyterLab {theme}"},
        "notebook-extension/tracker": {"windowingMode": "none"},
    }
    for name, values in settings.items():
        file = folder / f"CONFIG_DIR/lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    page = browser.new_page(viewport={"width": 1200, "height": 1500})
    page.goto(address)
    session = "window.jupyterapp?.shell.currentWidget?.sessionContext"
    ready = f"{session}?.isReady && {session}.session?.kernel?.status == 'idle'"
    page.wait_for_function(ready, timeout=120_000)
    return Notebook(page)


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with sync_api.sync_playwright() as playwright:
        yield (browser := playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE))
        browser.close()


@pytest.fixture(scope="module")
def notebook(lab, browser):
    notebook = opened(lab, browser, "Light")
    expect(notebook.run("setup")).to_contain_text("ready")
    return notebook


def drag(page, output, share):
    slider = output.locator(".noUi-base, .ui-slider")  # Of ipywidgets 8 and 7
    slider.scroll_into_view_if_needed()
    box = slider.bounding_box()
    slider.locator(".noUi-handle, .ui-slider-handle").hover()
    page.mouse.down()
    page.mouse.move(box["x"] + share * box["width"], box["y"], steps=3)
    page.mouse.up()


def watch_and_stop(notebook, output, name):
    def update():
        return int(re.search(r"update ([\d,]+) of", output.inner_text())[1].replace(",", ""))

    expect(output).to_contain_text("valid_loss")
    first = update()
    expect(output).not_to_contain_text(f"update {first:,} of")
    assert update() > first and "tokens a second" in output.inner_text()
    expect(output.locator("svg circle").nth(5)).to_be_visible()
    notebook.photograph(output, name)
    output.get_by_role("button", name="Stop").click()
    expect(output).to_contain_text("Stopped")
    return update()


def test_moving_the_slider_changes_the_masks_and_text_stays_text(notebook):
    output = notebook.run("masks")
    expect(output).to_contain_text("p=0.3,")
    notebook.photograph(output, "masks")
    before = output.inner_text().count("■")
    drag(notebook.page, output, 1.1)
    expect(output).to_contain_text("(100%)")
    assert output.inner_text().count("■") > 2 * before
    expect(table := notebook.run("table")).to_contain_text("surprise")
    notebook.page.wait_for_timeout(2000)  # MathJax would have run by now.
    for text in (output.inner_text(), table.inner_text()):
        assert all(token in text for token in ("<script>window.hacked=1</script>", "$x$", "_a"))
    assert notebook.page.evaluate("window.hacked") is None


def test_the_dashboard_advances_and_its_button_stops_a_running_cell(notebook):
    n_updates = watch_and_stop(notebook, output := notebook.run("blocking"), "dashboard")
    expect(output).to_contain_text(f"went on after {n_updates}")


def test_clicking_a_token_shows_guesses(notebook):
    output = notebook.run("blanks")
    output.locator("input[type=text]").fill("bread, $x$, _a, <script>window.hacked=1</script>")
    notebook.page.keyboard.press("Enter")
    expect(output).to_contain_text("bread, $x$, [?], <script>")
    output.get_by_role("button", name="$x$").click()
    expect(output).to_contain_text("bread, [?], [?], <script>")
    expect(output.locator("tbody tr")).to_have_count(10)
    assert "expected amount" in output.inner_text()
    notebook.photograph(output, "blanks")


def test_the_rate_picker_follows_its_controls(notebook):
    output = notebook.run("rates")
    drag(notebook.page, output, -0.1)
    output.locator("select").select_option(label="up to block 1")
    expect(output).to_contain_text("learn.freeze_to(2); learn.fit_one_cycle(3, 1.0e-07)")
    notebook.photograph(output, "rates")


def test_in_the_background_stop_works_with_no_help_from_the_kernel(lab, browser, notebook):
    notebook.page.close()  # The kernel stays.
    dark = opened(lab, browser, "Dark")
    watch_and_stop(dark, dark.run("background"), "dashboard-dark")
    expect(dark.run("after")).to_contain_text("kept True")
    for name, text in [("masks", "p=0.3,"), ("blanks", "prob"), ("rates", "fit_one_cycle")]:
        if os.environ.get("MLTRAIN_SCREENSHOTS"):
            expect(output := dark.run(name)).to_contain_text(text)
            dark.photograph(output, f"{name}-dark")
