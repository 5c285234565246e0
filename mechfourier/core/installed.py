"""Which release of a package is installed."""

from functools import cache
from importlib import metadata

from packaging.version import Version


@cache
def installed(package: str) -> tuple[int, ...]:
    """A package's major and minor version."""
    return Version(metadata.version(package)).release[:2]
