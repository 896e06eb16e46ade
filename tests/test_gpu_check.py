"""The report of `make gpu-check`. Its tests are in `test_gpu.py`."""

import runpy
import zipfile
from pathlib import Path

TOOL = runpy.run_path(str(Path(__file__).parents[1] / "tools/gpu_check.py"))


def test_a_step_that_fails_or_hangs_fails_the_check_and_is_in_the_report():
    good = {"Good": ["-c", "print('fine')"]}
    assert TOOL["check"](good, report := Path("report.md"))
    assert "## Good: passed" in report.read_text() and "torch 2." in report.read_text()
    assert not TOOL["check"]({"Bad": ["-c", "1 / 0"]} | good, report)
    assert all(x in report.read_text() for x in ("Bad: FAILED", "ZeroDivisionError", "fine"))
    assert not TOOL["check"]({"Slow": ["-c", "import time; time.sleep(600)"]}, report, 1)
    assert "the time was up" in report.read_text()


def test_a_wheel_never_hides_a_package_that_the_machine_has():
    for name in ("scikit_learn", "not_installed"):
        with zipfile.ZipFile(f"{name}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
    TOOL["unpack_missing"](Path(), site := Path("site"))
    assert [file.name for file in site.iterdir()] == ["not_installed.py"]
