"""Prints what the tests require, with each dependency at the lowest version that pyproject.toml allows."""

import re
import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
# Older releases of torch come from PyPI with gigabytes of CUDA libraries.
EXEMPT = {"torch"}


def requirements_of(extras):
    for extra in extras.split(","):
        for requirement in PROJECT["optional-dependencies"][extra]:
            ours = re.fullmatch(r"mechfourier\[(.+)]", requirement)
            yield from requirements_of(ours[1]) if ours else [requirement]


for requirement in PROJECT["dependencies"]:
    name, lowest = re.match(r"([\w-]+)>=([\d.]+)", requirement).groups()
    print(requirement if name in EXEMPT else f"{name}=={lowest}")
print(*requirements_of("test"), sep="\n")
