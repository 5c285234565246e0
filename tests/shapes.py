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
    if hasattr(hint, "__origin__") or not _is_shape(hint):
        return
    if not isinstance(value, hint):
        raise TypeError(f"{name} is not {hint}")


def _has_shapes(thing):
    return any(map(_is_shape, getattr(thing, "__annotations__", {}).values()))


def checked(function):
    signature = inspect.signature(function)

    @wraps(function)
    def wrapper(*args, **kwargs):
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            _check(name, value, signature.parameters[name].annotation)
        result = function(*args, **kwargs)
        _check("the result", result, signature.return_annotation)
        return result

    return wrapper if _has_shapes(function) else function


def make_cheap():
    """Spare the tests two costs of jaxtyping's import hook. Call this before importing the package's modules."""
    # A library that is first imported from a hooked module misses its cached bytecode, and is compiled again.
    libraries = "pandas plotly.express scipy.stats sklearn.metrics transformer_lens.model_bridge transformers.trainer"
    for name in libraries.split():
        import_module(name)
    # The hook wraps every function, whether or not it names a shape.
    wrap = jaxtyping.jaxtyped
    jaxtyping.jaxtyped = lambda **options: lambda thing: wrap(thing, **options) if _has_shapes(thing) else thing
