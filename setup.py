"""Builds the package from settings.ini, the one home of its metadata."""

import site
import sys
from configparser import ConfigParser
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import Requirement
from setuptools import find_packages, setup


def keeping_torch(requirements: list[str]) -> list[str]:
    """`requirements`, with torch held at the installed version where pip would replace that.

    fastai requires torchvision. If that is absent, pip takes its newest release, and the torch that
    goes with it. A build such as 2.9.1+cpu is not held, since PyPI's torchvision fails beside it.
    """
    # pip hides these folders from `sys.path` while it builds. A plain venv has only its own.
    path = [site.getusersitepackages()] if sys.base_prefix in site.PREFIXES else []
    path += site.getsitepackages()
    torch, vision = (next(distributions(name=n, path=path), None) for n in ("torch", "torchvision"))
    bounds = next(r.specifier for r in map(Requirement, requirements) if r.name == "torch")
    if torch is None or vision is not None or "+" in torch.version or torch.version not in bounds:
        return requirements
    return [*requirements, f"torch=={torch.version}"]


parser = ConfigParser(interpolation=None)
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]

setup(
    name=settings["lib_name"],
    version=settings["version"],
    description=settings["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    author=settings["author"],
    license=settings["license"],
    keywords=settings["keywords"].split(),
    python_requires=f">={settings['min_python']}",
    packages=find_packages(include=["mltrain", "mltrain.*"]),
    package_data={"mltrain": ["py.typed"]},
    install_requires=keeping_torch(settings["requirements"].split()),
    extras_require={
        key.removesuffix("_requirements"): value.split()
        for key, value in settings.items()
        if key.endswith("_requirements")
    },
    entry_points={
        "console_scripts": settings["console_scripts"].split(),
        "nbdev": ["mltrain=mltrain._modidx:d"],
    },
)
