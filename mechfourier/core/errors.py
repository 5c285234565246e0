"""One family of exceptions, and one warning."""

import math
import sys
import warnings
from collections.abc import Collection
from importlib import import_module
from numbers import Real
from pathlib import Path
from reprlib import repr as brief
from types import ModuleType


class MechFourierError(Exception):
    """Base of everything that mechfourier raises on purpose."""


class InputError(MechFourierError, ValueError):
    """An argument, a file or a model that cannot give the answer that was asked for."""


class MissingExtraError(MechFourierError, ImportError):
    """An optional dependency is not installed."""


class MechFourierWarning(UserWarning):
    """The result was computed, but should not be read at face value."""


def warn(message: str) -> str:
    """Issue a warning at the caller's own line, and return it to be kept in a result's notes."""
    package, frame, level = str(Path(__file__).parents[1]), sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, MechFourierWarning, stacklevel=level)
    return message


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(value == choice for choice in choices):
        raise InputError(f"{name}={brief(value)} is not known. Choose from {', '.join(map(repr, choices))}.")


def check_count(name: str, value: object, minimum: int = 1, maximum: int | None = None) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < minimum:
        raise InputError(f"{name}={brief(value)} must be a whole number of at least {minimum}.")
    if maximum is not None and value.__index__() > maximum:
        raise InputError(f"{name}={brief(value)} is too large; the limit is {maximum:,}.")


def check_at_least(name: str, value: object, least: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) < math.inf:
        raise InputError(f"{name}={brief(value)} must be a number of at least {least:g}.")


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which is in the '{extra}' extra. "
            f'Run pip install ".[{extra}]" in your clone of mechfourier.'
        ) from error
