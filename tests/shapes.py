"""The run-time check of jaxtyping shapes.

Other annotations are left to mypy: checking them here would hide the package's own messages for bad input.
"""

import inspect
from functools import wraps
from importlib import import_module
from typing import get_args

import jaxtyping
from jaxtyping import AbstractArray


def _is_shape(hint):
    return any(isinstance(part, type) and issubclass(part, AbstractArray) for part in get_args(hint) or [hint])


def _check(name, value, hint):
    if hint and not isinstance(value, hint):
        raise TypeError(f"{name} is not {hint}")


def _shapes_of(thing):
    hints = getattr(thing, "__annotations__", {})
    return {name: hint for name, hint in hints.items() if _is_shape(hint) and not hasattr(hint, "__origin__")}


def checked(function):
    signature, shapes = inspect.signature(function), _shapes_of(function)

    @wraps(function)
    def wrapper(*args, **kwargs):
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            _check(name, value, shapes.get(name))
        result = function(*args, **kwargs)
        _check("the result", result, shapes.get("return"))
        return result

    return wrapper if shapes else function


def make_cheap():
    """Spare the tests two costs of jaxtyping's import hook. Call this before importing the package's modules."""
    # A library that is first imported from a hooked module misses its cached bytecode, and is compiled again.
    libraries = "pandas plotly.express scipy.stats sklearn.metrics transformer_lens.model_bridge transformers.trainer"
    for name in libraries.split():
        import_module(name)
    # The hook wraps every function, whether or not it names a shape.
    wrap = jaxtyping.jaxtyped
    jaxtyping.jaxtyped = lambda **options: lambda thing: wrap(thing, **options) if _shapes_of(thing) else thing
