"""Run the notebooks named on the command line, and save their outputs for others to read."""

import base64
import io
import os
import re
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image


def smaller(png: re.Match[str]) -> str:
    """A PNG in base 64, with 64 colours: a third of the size."""
    image = Image.open(io.BytesIO(base64.b64decode(png[0]))).convert("RGB")
    image.quantize(64, Image.Quantize.FASTOCTREE).save(data := io.BytesIO(), "png", optimize=True)
    return base64.b64encode(data.getvalue()).decode()


def main() -> None:
    os.environ["MLTRAIN_STATIC"] = "1"  # A live widget is of no use without its kernel.
    # fastai causes this warning when it is imported by itself, and it names a local path.
    os.environ["PYTHONWARNINGS"] = "ignore:`torch.jit.script` is deprecated"
    for path in map(Path, sys.argv[1:]):
        notebook = nbformat.read(path, 4)
        options = {"record_timing": False, "store_widget_state": False, "timeout": None}
        NotebookClient(notebook, resources={"metadata": {"path": path.parent}}, **options).execute()
        text = re.sub(r"iVBORw0KGgo[\w+/=]+", smaller, nbformat.writes(notebook))
        path.write_text(f"{text}\n", "utf-8")


if __name__ == "__main__":
    main()
