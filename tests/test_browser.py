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
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium, which is not on the PATH"),
]

OFFLINE = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
OFFLINE += ["--disable-component-update", "--disable-sync"]
OFFLINE += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
CELLS = {
    "setup": """
import time
from mltrain.all import *
events = simulate_shoppers(60)
odd = {"pasta": "<script>window.hacked=1</script>", "basil": "$x$", "milk": "_a"}
events["token"] = events["token"].astype(str).replace(odd)
dls = SequenceDataLoaders.from_events(events, "customer_id", "token", "time", "amount", bs=16)
small = dict(config=dict(width=16, n_layers=2), seed=0, precision="fp32")
shop, other = masked_learner(dls, **small), masked_learner(dls, **small)
class Slow(Callback):  # An endless fit leaves the processor to the browser.
    def after_step(self): time.sleep(0.25)
print("ready")""",
    "masks": "mask_explorer(shop, 5)",
    "table": "shop.score(list(odd.values()))",
    "blanks": "blank_explorer(shop, events, max_events=8)",
    "rates": "rate_picker(shop, num_it=8)",
    "history": "history_explorer(shop, events, k=3, max_events=8)",
    "losses": "shop.fit(3)\ndisplay(dls.summary(), shop.show_results(max_n=2), shop.check())\n"
    "print('all shown')",
    "blocking": """
other.fine_tune(10_000, freeze_epochs=10_000, cbs=[Dashboard(), Slow()])
print("went on after", len(other.history))""",
    "deaf": """
from contextlib import nullcontext
from unittest.mock import patch
with patch("mltrain.widgets.dashboard.hearing_clicks", lambda *args: nullcontext()):
    run = in_background(shop.fit, 10_000, cbs=Slow())
    while run.dashboard.status == "Starting": time.sleep(0.1)""",
    "wait": 'print("waiting")\nrun.wait()',
    "run": "run",
    "cut": "other.fit(10_000, cbs=[Dashboard(), Slow()])",
    "after": 'run.wait()\nprint("kept", shop.validate()[0] == shop.history.valid_loss.iloc[-1])',
    "background": "run = in_background(shop.fit, 10_000, cbs=Slow())",
    "busy": "with other.no_bar(), other.no_logging():\n"
    '    other.fit(10_000, cbs=[Dashboard(), Slow()])\nprint("went on")',
}
PATIENCE = 240_000  # Milliseconds
# Sets a formula after all that wait to be set, and so ends when MathJax has been over the page.
TYPESET = """async () => {
  const node = document.body.appendChild(document.createElement("p"));
  node.textContent = "$y$";
  await jupyterapp.shell.currentWidget.content.rendermime.latexTypesetter.typeset(node);
  if (!node.querySelector("mjx-container")) throw Error("MathJax has not run");
  node.remove();
}"""
# The texts in an element whose colour is too close to that behind them. Tracebacks are IPython's.
UNREADABLE = """root => {
  const rgba = text => [...text.match(/[\\d.]+/g).map(Number), 1].slice(0, 4);
  const over = (top, below) => below.map((x, i) => top[i] * top[3] + x * (1 - top[3]));
  const behind = node =>
    node ? over(rgba(getComputedStyle(node).backgroundColor), behind(node.parentElement))
         : [255, 255, 255];
  const light = rgb => 0.05 + [0.2126, 0.7152, 0.0722].reduce(
    (sum, weight, i) => sum + weight * ((rgb[i] / 255 + 0.055) / 1.055) ** 2.4, 0);
  return [...root.querySelectorAll(".jp-OutputArea-output *")].filter(node => {
    const own = [...node.childNodes].some(x => x.nodeType == 3 && x.data.trim());
    if (!own || !node.checkVisibility() || node.closest(".jp-RenderedText")) return false;
    const back = behind(node), text = over(rgba(getComputedStyle(node).color), back);
    return Math.max(light(text) / light(back), light(back) / light(text)) < 3;
  }).map(node => node.textContent);
}"""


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
        for _ in range(PATIENCE // 200):
            if found := re.search(r"http://127\.0\.0\.1:\d+", (folder / "log").read_text()):
                break
            time.sleep(0.2)
        assert found, (folder / "log").read_text()
        yield folder, f"{found[0]}/lab/tree/a.ipynb?token={token}"
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):  # It can hang after it has ended its kernel.
            server.wait(30)
        server.kill()


class Notebook:
    def __init__(self, page):
        self.page, self.ran = page, set()

    def command(self, name, **arguments):
        self.page.evaluate(
            "([n, a]) => {window.jupyterapp.commands.execute(n, a)}", [name, arguments]
        )

    def wait_until(self, condition):
        """Wait for JavaScript's `condition`, in which `panel` is the notebook in front."""
        panel = "window.jupyterapp?.shell.currentWidget"
        self.page.wait_for_function(
            f"(panel => panel?.context && ({condition}))({panel})", polling=300
        )

    def output(self, name):
        cells = self.page.locator(".jp-NotebookPanel .jp-CodeCell")
        return cells.nth(list(CELLS).index(name)).locator(".jp-OutputArea")

    def live(self, name):
        return self.output(name).locator(".widget-vbox")

    def run(self, name):
        """Run a cell, and give its output."""
        self.page.evaluate(
            "n => {jupyterapp.shell.currentWidget.content.activeCellIndex = n}",
            list(CELLS).index(name),
        )
        self.command("notebook:run-cell")
        self.ran.add(name)
        return self.output(name)

    def save(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")

    def photograph(self, output, name):
        if folder := os.environ.get("MLTRAIN_SCREENSHOTS"):
            output.screenshot(path=Path(folder) / f"{name}.png")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE)
    with sync_api.sync_playwright() as playwright:
        yield (browser := playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE))
        browser.close()


@pytest.fixture(scope="module")
def notebook(lab, browser):
    folder, address = lab
    settings = {
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
        "apputils-extension/themes": {"theme": "JupyterLab Dark"},
        "notebook-extension/tracker": {"windowingMode": "none"},
        "docmanager-extension/plugin": {"autosave": False},
    }
    for name, values in settings.items():
        file = folder / f"CONFIG_DIR/lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    page = browser.new_page(viewport={"width": 1300, "height": 1000})
    page.set_default_timeout(PATIENCE)
    page.on("dialog", lambda dialog: dialog.accept())  # "Leave this page?"
    page.goto(address)
    notebook = Notebook(page)
    notebook.wait_until("panel.sessionContext.session?.kernel?.status == 'idle'")
    shows(notebook.run("setup"), "ready")
    return notebook


def shows(output, text):
    """Wait until `text` can be seen. A live widget has a hidden picture beside it."""
    expect(output).to_contain_text(text, use_inner_text=True)


def enter(box, text):
    box.fill(text)
    box.press("Enter")


def drag(page, output, share):
    slider = output.locator(".noUi-base, .ui-slider")  # Of ipywidgets 8 and 7
    slider.scroll_into_view_if_needed()
    box = slider.bounding_box()
    slider.locator(".noUi-handle, .ui-slider-handle").hover()
    page.mouse.down()
    page.mouse.move(box["x"] + share * box["width"], box["y"])
    page.mouse.up()


def watch_and_stop(notebook, live, name):
    def update():
        return int(re.search(r"update ([\d,]+) of", live.inner_text())[1].replace(",", ""))

    shows(live, "valid_loss")
    first = update()
    expect(live).not_to_contain_text(f"update {first:,} of")
    assert update() > first and "time left" in live.inner_text()
    notebook.photograph(live, name)
    live.get_by_role("button", name="Stop").click()
    shows(live, "Stopped")
    expect(live.get_by_role("button", name="Stop")).to_be_hidden()
    assert "time left" not in live.inner_text() and drawn_images(live) == 2
    return update()


def drawn_images(output):
    drawn = "all => Promise.all(all.map(x => x.decode())).then(done => done.length)"
    return output.locator("img:visible").evaluate_all(drawn)


def test_the_rate_is_dragged_or_typed_and_text_stays_text(notebook):
    output = notebook.run("masks")
    shows(live := notebook.live("masks"), "shop.mask_tokens.p = 0.3;")
    assert output.inner_text().count("In this batch") == 1
    before = output.inner_text().count("■")
    drag(notebook.page, output, 1.1)
    shows(live, "(100%)")
    assert output.inner_text().count("■") > 2 * before
    for typed, p in [("12.5", 0.125), ("50%", 0.5)]:
        enter(output.locator("input[type=text]"), typed)
        shows(live, f"shop.mask_tokens.p = {p};")
    enter(output.locator("input[type=text]"), "500")
    shows(live, "was not used")
    expect(output.locator("input[type=text]")).to_have_value("50%")
    notebook.photograph(output, "masks")
    shows(table := notebook.run("table"), "surprise")
    notebook.page.evaluate(TYPESET)
    for text in (output.inner_text(), table.inner_text()):
        assert all(token in text for token in ("<script>window.hacked=1</script>", "$x$", "_a"))
    assert notebook.page.evaluate("window.hacked") is None


def test_clicking_a_token_shows_guesses(notebook):
    output, live = notebook.run("blanks"), notebook.live("blanks")
    enter(output.get_by_placeholder("or type an id"), "41")
    shows(live, "later ones are left out")
    notebook.photograph(output, "blanks")
    enter(
        output.get_by_placeholder("then Enter"), "bread, $x$, _a, <script>window.hacked=1</script>"
    )
    shows(live, "bread, $x$, [?], <script>")
    output.get_by_role("button", name="$x$").click()
    shows(live, "bread, [?], [?], <script>")
    expect(live.locator("tbody tr")).to_have_count(10)
    assert "expected amount" in output.inner_text()


def test_the_rate_picker_follows_its_controls(notebook):
    output, live = notebook.run("rates"), notebook.live("rates")
    drag(notebook.page, output, -0.1)
    shows(live, "shop.unfreeze(); shop.fit_one_cycle(3, 1.0e-07)")
    output.locator("select").select_option(label="up to block 1")
    enter(output.locator("input[type=text]").first, "0.0025")
    shows(live, "shop.freeze_to(2); shop.fit_one_cycle(3, 2.5e-03)")
    notebook.photograph(output, "rates")


def test_an_id_is_stepped_to_or_chosen_and_its_history_shown(notebook):
    output, live = notebook.run("history"), notebook.live("history")
    output.get_by_title("The next id").click()
    shows(live, re.compile(r"\(2 of 60\)\s+History.*Anomalies.*from a baseline", re.S))
    output.locator("select").select_option(index=40)
    shows(live, re.compile(r"\(41 of 60\)\s+History", re.S))
    notebook.photograph(output, "history")


def test_stop_in_the_frozen_phase_ends_a_running_cell_and_leaves_the_curve(notebook):
    output = notebook.run("blocking")
    n_updates = watch_and_stop(notebook, live := notebook.live("blocking"), "dashboard")
    shows(output, f"went on after {n_updates}")
    assert f"update {n_updates} of" in live.inner_text() and drawn_images(output) == 2


def test_an_interrupted_wait_leaves_the_fit_running_and_stop_needs_no_help(notebook):
    notebook.run("deaf")
    shows(output := notebook.run("wait"), "waiting")
    shows(notebook.live("deaf"), "valid_loss")
    notebook.command("notebook:interrupt-kernel")
    shows(output, "the fit goes on")
    notebook.wait_until("panel.sessionContext.session.kernel.status == 'idle'")
    notebook.run("run")
    watch_and_stop(notebook, notebook.live("run"), "run")
    shows(notebook.run("after"), "kept True")


def test_an_interrupted_fit_shows_no_time_left(notebook):
    output = notebook.run("cut")
    shows(output, re.compile(r"time left.*\d\d<\d", re.S))  # The dashboard's, and fastprogress's
    notebook.command("notebook:interrupt-kernel")
    shows(output, re.compile("Interrupted.*KeyboardInterrupt", re.S))
    assert not re.search(r"time left|\d\d<\d", output.inner_text())


def test_all_is_readable_in_a_dark_theme(notebook):
    shows(output := notebook.run("losses"), "all shown")
    notebook.photograph(output, "losses")
    whole = notebook.page.locator(".jp-Notebook")
    assert whole.evaluate(UNREADABLE) == []
    output.locator("table").first.evaluate("table => table.className = 'fastprogress'")
    if (
        "table.fastprogress" in whole.text_content()
    ):  # Its style, since 1.1, is what was unreadable.
        assert "valid_loss" in whole.evaluate(UNREADABLE)


def test_stop_works_after_the_page_is_reloaded(notebook):
    for name in ("background", "busy"):
        notebook.run(name)
        shows(notebook.live(name), "Training")
    notebook.save()
    notebook.page.reload()
    watch_and_stop(notebook, notebook.live("busy"), "reloaded")
    watch_and_stop(notebook, notebook.live("background"), "reloaded-background")
    shows(notebook.run("after"), "kept True")


def test_without_its_kernel_or_trust_each_widget_is_a_picture_of_its_last_state(lab, notebook):
    names = [
        x for x in ("masks", "blanks", "rates", "history", "blocking", "run") if x in notebook.ran
    ]
    notebook.run("masks")
    enter(notebook.live("masks").locator("input[type=text]"), "45")
    shows(notebook.live("masks"), "p = 0.45;")
    last = {}
    for name in {"masks", *names}:
        view = notebook.live(name).locator(".widget-html").last
        last[name] = view.inner_text().split(), drawn_images(view)
    notebook.save()
    notebook.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(notebook.live("masks")).to_be_hidden()
    shows(notebook.output("masks"), "p = 0.45;")
    notebook.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    copy = nbformat.read(lab[0] / "a.ipynb", 4)
    copy.cells[0].source += " "  # Its signature no longer fits.
    nbformat.write(copy, lab[0] / "untrusted.ipynb")
    notebook.command("apputils:change-theme", theme="JupyterLab Light")
    for file, trusted in [("a.ipynb", True), ("untrusted.ipynb", False)]:
        notebook.page.evaluate("jupyterapp.shell.currentWidget.dispose()")
        notebook.command("docmanager:open", path=file)
        notebook.wait_until(f"panel.context.path == '{file}' && panel.context.isReady")
        cell = "jupyterapp.shell.currentWidget.model.cells.get(1)"
        assert notebook.page.evaluate(f"{cell}.trusted") is trusted
        if trusted:  # JupyterLab has given up on the widget, out of sight.
            expect(notebook.output("masks")).to_contain_text("model not found")
        shows(notebook.output("masks"), "p = 0.45;")
        notebook.page.evaluate(TYPESET)
        for name, (words, n_images) in last.items():
            shows(output := notebook.output(name), words[-1])
            assert output.inner_text().split()[: len(words)] == words, name
            assert drawn_images(output) == n_images, name
            notebook.photograph(output, f"{name}-{'reopened' if trusted else 'untrusted'}")
        outputs = notebook.page.locator(".jp-NotebookPanel .jp-OutputArea")
        seen = " ".join(outputs.all_inner_texts())
        assert not re.search("model not found|Loading widget|time left", seen)
        assert outputs.locator("input:visible, select:visible, button:visible").count() == 0
        assert notebook.page.locator(".jp-NotebookPanel").evaluate(UNREADABLE) == []
