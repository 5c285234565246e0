"""The run-time check of jaxtyping shapes.

Other annotations are left to mypy: checking them here would hide the package's own messages for bad input.
"""

import inspect
from dataclasses import is_dataclass
from functools import wraps
from importlib import import_module
from typing import get_args

import jaxtyping
from jaxtyping import AbstractArray, jaxtyped


def _is_shape(hint):
    return any(isinstance(part, type) and issubclass(part, AbstractArray) for part in get_args(hint) or [hint])


def _check(name, value, hint):
    if hint and not isinstance(value, hint):
        raise TypeError(f"{name} is not {hint}")


def _shapes_of(thing):
    hints = getattr(thing, "__annotations__", {})
    return {name: hint for name, hint in hints.items() if _is_shape(hint) and not hasattr(hint, "__origin__")}


def checked(function):
    if not (shapes := _shapes_of(function)):
        return function
    if isinstance(function, type):  # The hook also decorates classes.
        if is_dataclass(function):
            function.__init__ = checked(function.__init__)
        return function
    signature = inspect.signature(function)

    @wraps(function)
    def wrapper(*args, **kwargs):
        with jaxtyped("context"):  # Inside it, a named axis has one length.
            for name, value in signature.bind(*args, **kwargs).arguments.items():
                _check(name, value, shapes.get(name))
            result = function(*args, **kwargs)
            _check("the result", result, shapes.get("return"))
        return result

    return wrapper


def make_cheap():
    """Spare the tests two costs of jaxtyping's import hook. Call this before importing the package's modules."""
    # A library that is first imported from a hooked module misses its cached bytecode, and is compiled again.
    libraries = "pandas plotly.express scipy.stats sklearn.metrics transformer_lens.model_bridge transformers.trainer"
    for name in libraries.split():
        import_module(name)
    # The hook wraps every function, whether or not it names a shape, and checks the arguments twice.
    jaxtyping.jaxtyped = lambda **_: checked
